# R's side of the benchmarks. Usage: Rscript peer.R JOB SEED; writes answer.csv, and prints CPU and
# wall seconds.
suppressMessages(library(SimDesign))

arguments <- commandArgs(TRUE)
set.seed(as.integer(arguments[2]))

student <- function(x, y) {
  df <- length(x) + length(y) - 2
  pooled <- (sum((x - mean(x))^2) + sum((y - mean(y))^2)) / df
  c(b = mean(x) - mean(y), se = sqrt(pooled / length(x) + pooled / length(y)), df = df)
}

welch <- function(x, y) {
  vx <- var(x) / length(x)
  vy <- var(y) / length(y)
  df <- (vx + vy)^2 / (vx^2 / (length(x) - 1) + vy^2 / (length(y) - 1))
  c(b = mean(x) - mean(y), se = sqrt(vx + vy), df = df)
}

study <- function(replications) {
  generate <- function(condition, fixed_objects) {
    list(x = rnorm(condition$n, 1, condition$sd), y = rnorm(40))
  }
  analyse <- function(condition, dat, fixed_objects) {
    c(student = student(dat$x, dat$y), welch = welch(dat$x, dat$y))
  }
  summarise <- function(condition, results, fixed_objects) {
    unlist(lapply(c(student = "student", welch = "welch"), function(method) {
      own <- function(name) results[[paste0(method, ".", name)]]
      half <- qt(0.975, own("df")) * own("se")
      c(bias = bias(own("b"), 1), rmse = RMSE(own("b"), 1),
        coverage = ECR(cbind(own("b") - half, own("b") + half), 1))
    }))
  }
  design <- createDesign(n = c(5, 10, 20, 40), sd = c(0.5, 1, 3))
  found <- runSimulation(design, replications, generate, analyse, summarise, verbose = FALSE)
  found[c("student.coverage", "welch.coverage")]
}

solve <- function(effects) {
  generate <- function(condition, fixed_objects) {
    list(x = rnorm(condition$n, condition$effect), y = rnorm(condition$n))
  }
  analyse <- function(condition, dat, fixed_objects) {
    test <- student(dat$x, dat$y)
    c(p = 2 * pt(-abs(test[["b"]] / test[["se"]]), test[["df"]]))
  }
  summarise <- function(condition, results, fixed_objects) EDR(results, alpha = 0.05)
  design <- createDesign(n = NA, effect = effects)
  found <- SimSolve(design, c(5, 500), 0.8, generate, analyse, summarise, verbose = FALSE)
  data.frame(n = found$n)
}

invisible(study(5))  # The first call loads and compiles code.
seconds <- system.time(
  answer <- switch(arguments[1], study = study(2000), solve = solve(c(0.3, 0.5, 0.8)))
)
write.csv(answer, "answer.csv", row.names = FALSE)
cat("\n", sum(seconds[1:2]), seconds[3])
