description: |
  For each query, find the squared Euclidean distance to the nearest of a set of points.

  The input is the tuple `(queries, points)` of FP32 tensors, queries × dims and points × dims.
  The output is an FP32 tensor with one distance for each query.

files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: reference.py, source: reference.py}

ranking_by: geom

tests:
  - {queries: 1, points: 1, dims: 1, seed: 1}
  - {queries: 37, points: 101, dims: 3, seed: 2}
  - {queries: 130, points: 67, dims: 16, seed: 3}

benchmarks:
  - {queries: 256, points: 256, dims: 3, seed: 4}
  - {queries: 256, points: 512, dims: 16, seed: 5}
