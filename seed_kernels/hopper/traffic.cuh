// Reading A and writing H. ALIGNMENT divides n: with 64 there are no edges, with 4 there are vectors.

struct Job {
  int matrix, index;

  // Matrices go in groups, so that a panel is still in L2 when the next strip wants it.
  DEVICE Job(u32 ticket, u32 batch, u32 tiles, u32 group_size) {
    const u32 first = ticket / (group_size * tiles) * group_size, size = min(group_size, batch - first);
    const u32 within = ticket - first * tiles;
    index = within / size;
    matrix = first + within % size;
  }
  DEVICE long long offset(int n) const { return (long long)matrix * n * n + 64 * index; }
};

// With one block to an SM nothing else hides the latency of device memory.
DEVICE void prefetch_strip(const Place& at, const float* a, const Job& job, int n) {
  const int column = 32 * (at.thread & 1);
  if (64 * job.index + column >= n) return;
  ROLLED
  for (int row = at.rank * 128 + at.thread / 2; row < n; row += 128 * CLUSTER)
    prefetch_to_l2(a + job.offset(n) + row * n + column);
}

// Through shared memory, so that it arrives while the registers still hold the strip before it.
DEVICE void start_reading(Shared& s, const Place& at, const float* a, const Job& job, int n) {
  constexpr int WIDTH = ALIGNMENT % 4 ? 1 : 4, ACROSS = 64 / WIDTH, DOWN = THREADS / ACROSS;
  const int column = at.thread % ACROSS * WIDTH, first_row = at.thread / ACROSS;
  const bool column_inside = ALIGNMENT == 64 || 64 * job.index + column < n;
  const float* corner = a + job.offset(n);
  ROLLED
  for (int local = 0, top = 64 * at.rank; top < n; local++, top += 64 * CLUSTER) {
    _Pragma("unroll 4")
    for (int down = 0; down < 64; down += DOWN) {
      const int row = first_row + down;
      const bool inside = ALIGNMENT == 64 || (column_inside && top + row < n);
      start_copy<4 * WIDTH>(&s.incoming[local][row][column],
                            corner + (inside ? (u32)((top + row) * n + column) : 0), inside);
    }
  }
}

DEVICE void read_tile(const Shared& s, const Place& at, int slot, Fragment& x) {
  UNROLL
  for (int i = 0; i < 32; i++) {
    if (side(i)) continue;
    const float2 pair = *(const float2*)&s.incoming[at.group + 2 * slot][at.n(i)][at.column];
    x[i] = pair.x, x[i + 2] = pair.y;
  }
}

// `corner` is the strip's first element in H, and `columns` counts from there to the edge.
DEVICE void write_tile(const Place& at, const Fragment& x, float* corner, int tile, int n, int columns) {
  const int rows = n - 64 * tile - at.row;
  if (ALIGNMENT < 64 && at.column >= columns) return;
  char* first = (char*)(corner + (64 * tile + at.row) * n + at.column);
  UNROLL
  for (int i = 0; i < 32; i++) {
    const int row = 8 * (i >> 2) + (i & 1);
    if (side(i)) continue;
    float* target = (float*)(first + (u64)(u32)n * (u32)(4 * row));
    const bool inside = ALIGNMENT == 64 || row < rows;
    if (ALIGNMENT > 1 && inside) __stcs((float2*)target, make_float2(x[i], x[i + 2]));
    if (ALIGNMENT == 1 && inside) target[0] = x[i];
    if (ALIGNMENT == 1 && inside && at.column + 1 < columns) target[1] = x[i + 2];
  }
}

// Puts R over V's ones and zeros.
DEVICE void insert_r(const Shared& s, const Place& at, Fragment& x, float2 unit) {
  UNROLL
  for (int i = 0; i < 32; i++) {
    if (side(i)) continue;
    const float2 r = *(const float2*)&s.triangles[at.n(i)][at.column];
    if (at.n(i) <= at.column) x[i] = r.x * unit.x;
    if (at.n(i) <= at.column + 1) x[i + 2] = r.y * unit.y;
  }
}
