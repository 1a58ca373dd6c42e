"""Speculative decoding: drafters guess tokens, and one step checks several of them.

A draft is accepted if it is the very token that the model chooses there. A position's random numbers do not
depend on how it is reached, so sampling gives the tokens that it gives without drafts.
"""
