# The mean of values in [0, 100] with Laplace noise, for replace-one neighbours.
#
#   dpaudit mechanism --command "Rscript examples/languages/mean.R" \
#     --data examples/data/patients.csv --column age --neighbours replace --epsilon 1
#
# With the argument `unclipped` it forgets to clip, and the audit says so.

clipped <- !("unclipped" %in% commandArgs(trailingOnly = TRUE))

private_means <- function(values, size, epsilon = 1) {
  if (clipped) values <- pmin(pmax(values, 0), 100)
  scale <- 100 / (length(values) * epsilon)
  mean(values) + scale * (rexp(size) - rexp(size))
}

# Base R has no JSON parser, and these requests need little of one. jsonlite works too.
numbers_after <- function(key, line) {
  text <- sub(sprintf('.*"%s":\\[?([-+.,0-9a-z]*).*', key), "\\1", line, perl = TRUE)
  scan(text = sub(",$", "", text), sep = ",", na.strings = "null", quiet = TRUE)
}

requests <- file("stdin", "r")
while (length(line <- readLines(requests, n = 1)) > 0) {
  set.seed(numbers_after("seed", line))
  outputs <- private_means(numbers_after("data", line), numbers_after("size", line))
  written <- ifelse(is.finite(outputs), sprintf("%.17g", outputs), "null")
  cat('{"outputs":[', paste(written, collapse = ","), "]}\n", sep = "")
  flush(stdout())
}
