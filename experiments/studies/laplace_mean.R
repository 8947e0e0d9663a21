# The Laplace mean with sensitivity 1/n, which is right only for values within a range of 1.
#
# With the argument `diffpriv`, that package draws the outputs. Without it, the same formula does.
# It speaks the protocol of docs/other-languages.md. An upper bound of null means max(data).

with_package <- "diffpriv" %in% commandArgs(trailingOnly = TRUE)
if (with_package) suppressPackageStartupMessages(library(diffpriv))

private_means <- function(values, size, epsilon) {
  sensitivity <- 1 / length(values)
  if (!with_package) {
    return(mean(values) + sensitivity / epsilon * (rexp(size) - rexp(size)))
  }
  mechanism <- DPMechLaplace(target = function(x) mean(x), sensitivity = sensitivity, dims = 1)
  budget <- DPParamsEps(epsilon = epsilon)
  replicate(size, releaseResponse(mechanism, privacyParams = budget, X = values)$response)
}

# Base R has no JSON parser, and these requests hold only numbers.
numbers_after <- function(key, line) {
  pattern <- sprintf('"%s":(\\[[^]]*|[^,}]*)', key)
  text <- sub("^[^:]*:\\[?", "", regmatches(line, regexpr(pattern, line, perl = TRUE)))
  scan(text = text, sep = ",", na.strings = "null", quiet = TRUE)
}

requests <- file("stdin", "r")
while (length(line <- readLines(requests, n = 1)) > 0) {
  set.seed(numbers_after("seed", line))
  values <- pmax(numbers_after("data", line), numbers_after("lower", line))
  values <- pmin(values, numbers_after("upper", line), na.rm = TRUE)
  outputs <- private_means(values, numbers_after("size", line), numbers_after("epsilon", line))
  written <- ifelse(is.finite(outputs), sprintf("%.17g", outputs), "null")
  cat('{"outputs":[', paste(written, collapse = ","), "]}\n", sep = "")
  flush(stdout())
}
