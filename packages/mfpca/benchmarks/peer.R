# R's side of the benchmarks. Usage: Rscript peer.R METHOD FILE ...; prints CPU and wall seconds.
suppressMessages({library(refund); library(lme4); library(splines)})

method <- commandArgs(TRUE)[1]
seconds <- 0
for (file in commandArgs(TRUE)[-1]) {
  if (method == "matrix") {
    Y <- matrix(readBin(file, "double", 6000 * 700), 6000, byrow = TRUE)
  } else {
    d <- read.csv(file)
  }
  if (method %in% c("face", "levels")) Y <- unclass(with(d, tapply(y, list(id, t), mean)))
  fit <- switch(method,
    lme4 = function() suppressWarnings(suppressMessages(lmer(y ~ ns(t, 5) + (ns(t, 2) | id), d))),
    matrix = function() fpca.face(Y),
    face = function() fpca.face(Y, knots = min(35, ncol(Y) - 5), pve = 0.9999),
    levels = function() mfpca.face(Y, id = with(d, tapply(subject, id, min)), twoway = FALSE)
  )
  fit()  # The first call loads and compiles code.
  seconds <- seconds + system.time(fit())
}
cat(sum(seconds[1:2]), seconds[3])
