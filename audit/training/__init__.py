"""Audits of DP-SGD: `watch` an unedited script, `probe` copies of it, and make the `checks`."""
