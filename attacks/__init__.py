"""Attacks turn outputs into scores, higher meaning "member". They know no claim or verdict."""
