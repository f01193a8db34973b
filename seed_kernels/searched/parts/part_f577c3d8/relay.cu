// The method of relay.cuh as a kernel of its own.
#include "relay.cuh"

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
relay_qr(const float *__restrict__ in, float *__restrict__ out, float *__restrict__ taus, char *mail, int *flags) {
  extern __shared__ __align__(128) char shared[];
  relay(in, out, taus, blockIdx.x / BLOCKS, shared, mail, flags);
}