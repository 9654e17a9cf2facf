"""Models of a latent signal that several modalities see through their responses.

Start reading at `gp.fit_gp`, which estimates the responses and the number of factors for both
models. `regularised.fit_regularised` then fits the regularised model's loadings and latents.

1. `groups` merges the streams that share times and a response, and `slots` lays out the responses.
2. `scan` finds starts.
3. For given loadings W and response parameters θ, `gp_solvers` or `regularised_solver` eliminates
   the latent, which both write in `splines`.
4. `data_term` turns the solver's answer into a gradient and descends; `log_posterior` adds priors.
5. `diagnostics` checks the result, and `intervals` profiles it.

In shapes, K is the number of factors and F the number of features of all streams. The products are
small and many, so BLAS is held to one thread: on a busy machine its workers would wait for one
another.
"""
