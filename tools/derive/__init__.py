"""Deriving rows of the library tables by inspecting and running each library.

1. Choose the callables that take a seed, are layers, or reach a word such as `rand`. Two stand for all that share a
   method, or for all of a module's factories (`callables`).
2. Call each in a forked worker in a scratch folder, with 2 GB, a few seconds, and no sockets, processes or writes
   elsewhere (`sandbox`).
3. A stream, or entropy, counts if another seed for it changes the result (`trials`). Where no arguments work, the
   source or the signature decides.
4. To find when a call draws, change one option at a time, and try shapes up to 600 by 520 and 10,050 by 3.
5. Write the rows that the library's own table does not already have (`rows`).
"""
