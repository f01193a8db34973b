description: Running sums along each row of an FP32 matrix. Small enough for a verdict in milliseconds.
files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: reference.py, source: reference.py}
ranking_by: geom
tests:
  - {rows: 1, columns: 3, seed: 1}
  - {rows: 5, columns: 17, seed: 2}
benchmarks:
  - {rows: 4, columns: 16, seed: 3}
  - {rows: 8, columns: 64, seed: 4}
