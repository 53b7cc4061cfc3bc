"""Matches a bill's machines with runs, and explains the difference. Pure functions, in one currency.

`machines` prepares the lines, `matcher` shares their hours out among runs, `findings` raises the flags,
and `accounts` books every amount to a part of the waterfall and to whoever pays. Call them within
`core.money.exactly`.
"""
