"""Audits of trained models.

`audit` takes a training function. It tests the claim with canaries (`games`, `verdict`,
`diagnosis`) and by `tracing` the noise, and measures the `risk` to real records with `shadows`.
`finished` takes a saved model, a language model or predictions, and gives the risk alone.
"""
