"""Matches an invoice's machines with runs, and explains the difference. Pure functions, in one currency.

`machines` prepares the lines, `matcher` allocates their hours to runs, `findings` raises the flags,
and `allocation` books every amount to a part of the waterfall and to a payer. Call them within
`core.money.exactly`.
"""
