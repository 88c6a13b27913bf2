// A Llama's kernels, for CUDA and HIP. They need no header, so a machine with a run-time compiler and no
// toolkit will do. The program defines WEIGHT, PACK, HEAD, CHUNK, PAIRS, THREADS and MOST_THREADS.

struct float32 {
  float value;
  __device__ float get() const { return value; }
  __device__ void set(float v) { value = v; }
};

struct bfloat16 {
  unsigned short bits;
  __device__ float get() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ void set(float v) {
    unsigned wide = __float_as_uint(v);
    bits = v != v ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16; // To the nearest, and to even at a tie.
  }
};

struct float16 {
#ifdef __CUDA_ARCH__
  unsigned short bits;
  __device__ float get() const {
    float v;
    asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
    return v;
  }
  __device__ void set(float v) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v)); }
#else
  _Float16 value;
  __device__ float get() const { return value; }
  __device__ void set(float v) { value = v; }
#endif
};

typedef WEIGHT Weight;

// Its alignment lets a thread read it with one instruction.
template <class T> struct alignas(PACK * sizeof(T)) Pack {
  T at[PACK];
};

struct alignas(Pack<Weight>) Head {
  Weight at[HEAD];
};

// What becomes of a product. GATED takes its first half through SiLU, and multiplies that by its second.
enum Mode { STORE, ADD, GATED };

struct Product {
  int outputs, inputs;
  Mode mode;
  float epsilon;
};

struct Attention {
  int layer, layers, heads, kv_heads, head_size;
  float amplitude;

  // A token's row has the queries' heads, then the keys', then the values'. The cache has the last two.
  __device__ int all_heads() const { return heads + 2 * kv_heads; }
  __device__ long long cached(long long position, int head) const { return ((position * layers + layer) * 2 * kv_heads + head) * HEAD; }
};

struct State {
  int position, tokens[CHUNK];
};

#define LOWEST (-__uint_as_float(0x7F800000))

// A team is one of NVIDIA's warps, or half of one of AMD's. Its threads exchange values without a barrier.
constexpr int TEAM = 32;

// With dependent launches a kernel starts while those before it still run, which hides the gaps between
// them. So each calls this before it touches anything but weights. It waits for them, and lets the next start.
static __device__ void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// The host makes dependent launches only if it finds this variable. An old compiler builds for an older device than
// the real one, and then take_turn does not wait.
#if __CUDA_ARCH__ >= 900
__device__ int takes_turns = 1;
#endif

// Returns the sum or the maximum of a value from each thread of the team.
template <bool maximum> static __device__ float over_team(float v) {
  for (int distance = TEAM / 2; distance > 0; distance /= 2) {
#ifdef __HIP__
    float other = __shfl_xor(v, distance);
#else
    float other = __shfl_xor_sync(~0u, v, distance);
#endif
    v = maximum ? fmaxf(v, other) : v + other;
  }
  return v;
}

template <bool maximum, int threads = THREADS> static __device__ float over_block(float v) {
  __shared__ float teams[threads / TEAM];
  v = over_team<maximum>(v);
  __syncthreads(); // The call before this one may still be reading.
  if (threadIdx.x % TEAM == 0) teams[threadIdx.x / TEAM] = v;
  __syncthreads();
  v = teams[0];
  for (int i = 1; i < threads / TEAM; i++) v = maximum ? fmaxf(v, teams[i]) : v + teams[i];
  return v;
}

// Returns the sums over the block of several values. A kernel calls it only once.
template <int count> static __device__ const float *each_over_block(const float (&values)[count]) {
  __shared__ float teams[THREADS / TEAM][count];
#pragma unroll
  for (int i = 0; i < count; i++) teams[threadIdx.x / TEAM][i] = over_team<false>(values[i]);
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS)
    for (int team = 1; team < THREADS / TEAM; team++) teams[0][i] += teams[team][i];
  __syncthreads();
  return teams[0];
}

static __device__ float inverse_rms(float squares, Product p) { return 1 / sqrtf(squares / p.inputs + p.epsilon); }

static __device__ float swiglu(float gate, float up) { return gate / (1 + expf(-gate)) * up; }

// A block copies one token's row of the table.
extern "C" __global__ void embed(float *x, const Weight *__restrict__ table, const State *state, int width) {
  take_turn();
  const Weight *row = table + (long long)state->tokens[blockIdx.x] * width;
  for (int i = threadIdx.x; i < width; i += THREADS) x[blockIdx.x * width + i] = row[i].get();
}

// A block multiplies x by PAIRS rows from each half of w. Normalizing only scales x, so it can be done last.
// Only many reads at once keep the memory busy, so a thread asks for its part of every row before it uses any.
// If w were __restrict__, the compiler would move those reads to after take_turn.
extern "C" __global__ void matvec(float *y, const Pack<Weight> *w, const Pack<float> *x, const Pack<Weight> *norm, Product p) {
  constexpr int rows = 2 * PAIRS;
  int packs = p.inputs / PACK, half = (p.outputs + 1) / 2;
  auto row = [&](int r) -> int { return blockIdx.x * PAIRS + r / 2 + r % 2 * half; };
  float sums[rows + 1] = {}; // The last is of the squares of x.
  for (int i = threadIdx.x; i < packs; i += THREADS) {
    Pack<Weight> parts[rows];
#pragma unroll
    for (int r = 0; r < rows; r++) parts[r] = w[(long long)(row(r) < p.outputs ? row(r) : 0) * packs + i];
    if (i < THREADS) take_turn();
    Pack<float> in = x[i];
    if (norm) {
      Pack<Weight> gain = norm[i];
      for (int j = 0; j < PACK; j++) sums[rows] += in.at[j] * in.at[j], in.at[j] *= gain.at[j].get();
    }
#pragma unroll
    for (int r = 0; r < rows; r++)
      for (int j = 0; j < PACK; j++) sums[r] += parts[r].at[j].get() * in.at[j];
  }
  const float *total = each_over_block(sums);
  int r = 2 * threadIdx.x, first = row(r), second = row(r + 1);
  if (r >= rows || first >= half) return;
  float scale = norm ? inverse_rms(total[rows], p) : 1, a = scale * total[r], b = scale * total[r + 1];
  y[first] = p.mode == GATED ? swiglu(a, b) : p.mode == ADD ? y[first] + a : a;
  if (p.mode != GATED && second < p.outputs) y[second] = p.mode == ADD ? y[second] + b : b;
}

// A block gives one token's row the weights' type, as blas needs, after normalizing it if there is a norm.
extern "C" __global__ void narrow(Weight *out, const float *x, const Weight *norm, Product p) {
  take_turn();
  out += blockIdx.x * p.inputs, x += blockIdx.x * p.inputs;
  float squares = 0;
  for (int i = threadIdx.x; i < p.inputs; i += THREADS) squares += x[i] * x[i];
  float scale = inverse_rms(over_block<false>(squares), p);
  for (int i = threadIdx.x; i < p.inputs; i += THREADS) out[i].set(norm ? x[i] * scale * norm[i].get() : x[i]);
}

// A block does for one token what GATED does.
extern "C" __global__ void gate(float *y, const float *x, int width) {
  take_turn();
  y += blockIdx.x * width, x += blockIdx.x * 2 * width;
  for (int i = threadIdx.x; i < width; i += THREADS) y[i] = swiglu(x[i], x[width + i]);
}

// A block takes one head of one token. Queries and keys are turned, and keys and values go to the cache.
extern "C" __global__ void rotate(float *qkv, Weight *cache, const float *angles, const State *state, Attention a) {
  take_turn();
  int position = state->position + blockIdx.x / a.all_heads(), head = blockIdx.x % a.all_heads(), half = HEAD / 2;
  float *own = qkv + blockIdx.x * HEAD;
  for (int i = threadIdx.x; i < half; i += THREADS) {
    bool turned = head < a.heads + a.kv_heads;
    float c = turned ? a.amplitude * cosf(position * angles[i]) : 1, s = turned ? a.amplitude * sinf(position * angles[i]) : 0;
    float u = own[i] * c - own[half + i] * s, v = own[half + i] * c + own[i] * s;
    if (head < a.heads) {
      own[i] = u, own[half + i] = v;
    } else {
      Weight *kept = cache + a.cached(position, head - a.heads);
      kept[i].set(u), kept[half + i].set(v);
    }
  }
}

// A block takes one query of one token, and each thread some positions of the text. A thread rescales what it
// has whenever its largest score rises, so that no length needs more memory.
extern "C" __global__ void __launch_bounds__(THREADS) attend(float *out, const float *qkv, const Weight *cache, const State *state, Attention a) {
  take_turn();
  int row = blockIdx.x / a.heads, head = blockIdx.x % a.heads, group = head / (a.heads / a.kv_heads), last = state->position + row;
  const float *query = qkv + (row * a.all_heads() + head) * HEAD;
  float largest = LOWEST, total = 0, sums[HEAD] = {};
  for (int position = threadIdx.x; position <= last; position += THREADS) {
    Head key = *(const Head *)(cache + a.cached(position, group)), value = *(const Head *)(cache + a.cached(position, a.kv_heads + group));
    float score = 0;
#pragma unroll
    for (int i = 0; i < HEAD; i++) score += query[i] * key.at[i].get();
    score /= sqrtf(HEAD);
    float raised = fmaxf(largest, score), fade = expf(largest - raised), share = expf(score - raised);
    largest = raised, total = total * fade + share;
#pragma unroll
    for (int i = 0; i < HEAD; i++) sums[i] = sums[i] * fade + share * value.at[i].get();
  }
  float fade = expf(largest - over_block<true>(largest));
  fade /= over_block<false>(total * fade);
#pragma unroll
  for (int i = 0; i < HEAD; i++) sums[i] *= fade;
  const float *mixed = each_over_block(sums);
  for (int i = threadIdx.x; i < HEAD; i += THREADS) out[blockIdx.x * HEAD + i] = mixed[i];
}

// One block finds the first of the largest logits, or -1 if none is a number, and makes that the next step.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) choose(State *state, const float *logits, int count, int step_tokens) {
  take_turn();
  float best = LOWEST;
  int token = -1;
#pragma unroll 16
  for (int i = threadIdx.x; i < count; i += MOST_THREADS) {
    float logit = logits[i];
    token = logit > best ? i : token, best = fmaxf(logit, best);
  }
  bool wins = best == over_block<true, MOST_THREADS>(best);
  token = -over_block<true, MOST_THREADS>(wins ? -token : LOWEST); // A float holds any token's id exactly.
  if (threadIdx.x == 0) state->position += step_tokens, state->tokens[0] = token;
}

// It writes what it has promised only to read, as a kernel with a bad pointer might.
extern "C" __global__ void wild(const char *weights) { *(volatile char *)weights = 1; }
