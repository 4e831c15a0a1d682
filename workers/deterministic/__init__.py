"""`--enable-deterministic-inference`: back ends whose results for a token depend on no other row.

The rule: the order of every sum follows from the model's sizes and the token's position alone. So a
token has the same bits whether it is decoded, prefilled, verified as a draft or read from a cache.
"""
