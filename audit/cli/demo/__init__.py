"""Four audits of bundled code on real data: two correct programs and their broken twins."""
