"""Merges sibling nests, which each compute one table of pairs again, where the model says that this is faster.

before:  nest:  local p = f(dot(q, k));  a[s] = dot(p, k over t)
         nest:  local p = f(dot(q, k));  b[t] = dot(p, q over s)
after:   nest:  a_start = 0
         nest:  local p = f(dot(q, k));  b[t] = dot(p, q over s);  a_sum[s] += dot(p, k over this tile of t)
         nest:  a = a_sum

One side of the table is dealt out to the blocks, and the other is swept. A sum over the first then *crosses* the
blocks: each adds its part to an array in f32. Those parts arrive in any order, so only a gradient may have such sums.

`choice.py` asks the model, `merging.py` builds the nests, and `partials.py` their loops. Siblings that share only their
operands, and no product, are left to `column_sums.py`, and their loops to `riders.py`.
"""
