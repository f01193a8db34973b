// Helpers for a panel's 32 x 32 matrices in shared memory, and the triangle T.

constexpr int LD = 36;  // the row stride of G, B and Z

DEVICE void split(float a, float b, u32 &head, u32 &rest) {
  head = pack(a, b);
  const float2 f = unpack(head);
  rest = pack(a - f.x, b - f.y);
}
DEVICE void mma3(float (&c)[4], const u32 (&head)[4], const u32 (&rest)[4], u32 h0, u32 h1, u32 r0, u32 r1) {
  mma(c, rest, h0, h1);
  mma(c, head, r0, r1);
  mma(c, head, h0, h1);
}
DEVICE void read4(float *to, const float *from) {
  const float4 v = *(const float4 *)from;
  to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
}

// From S = V'V, writes -T' as the A fragments of its blocks 00, 10 and 11, each as a head and a rest. Z is scratch.
DEVICE void form_triangle(const float *S, float *Z, const float *taus, uint4 *out, int lane) {
  const int corner = lane & 16, g = lane >> 2, t = lane & 3;
  float x[16], tau[16];
#pragma unroll
  for (int c = 0; c < 16; c++) x[c] = c == (lane & 15) ? -1.f : 0.f;
#pragma unroll
  for (int c = 0; c < 16; c += 4) read4(tau + c, taus + corner + c);
#pragma unroll
  for (int j = 0; j < 16; j++) {
    float row[16];
#pragma unroll
    for (int c = (j + 1) & ~3; c < 16; c += 4) read4(row + c, S + (corner + j) * LD + corner + c);
    x[j] *= tau[j];
#pragma unroll
    for (int c = j + 1; c < 16; c++) x[c] -= x[j] * row[c];
  }
#pragma unroll
  for (int c = 0; c < 16; c += 4) *(float4 *)(Z + lane * LD + corner + c) = make_float4(x[c], x[c + 1], x[c + 2], x[c + 3]);
  __syncwarp();

  u32 head[3][4], rest[3][4];
#pragma unroll
  for (int b = 0; b < 2; b++)
#pragma unroll
    for (int a = 0; a < 4; a++) {
      const float *p = Z + (16 * b + 8 * (a >> 1) + 2 * t) * LD + 16 * b + 8 * (a & 1) + g;
      split(p[0], p[LD], head[2 * b][a], rest[2 * b][a]);
    }
  // Block 10 is (block 11) S12' (block 00).
#pragma unroll
  for (int stage = 0; stage < 2; stage++) {
    float p[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float *from = (stage ? Z : S + 16) + (8 * half + g) * LD + 2 * t;
      u32 h0, h1, r0, r1;
      split(from[0], from[1], h0, r0);
      split(from[8], from[9], h1, r1);
      mma3(p[half], head[2 - stage], rest[2 - stage], h0, h1, r0, r1);
    }
#pragma unroll
    for (int a = 0; a < 4; a++) split(p[a >> 1][2 * (a & 1)], p[a >> 1][2 * (a & 1) + 1], head[1][a], rest[1][a]);
  }
#pragma unroll
  for (int b = 0; b < 3; b++) {
    out[64 * b + lane] = make_uint4(head[b][0], head[b][1], head[b][2], head[b][3]);
    out[64 * b + 32 + lane] = make_uint4(rest[b][0], rest[b][1], rest[b][2], rest[b][3]);
  }
}
