package faulty

// extensionBugsInC are in the extensions of the C plugin.
var extensionBugsInC = []Bug{
	inC("tiled-transpose-leaves-out-the-corner",
		"A transposing copy of more than a tile each way leaves out the corner where both sizes have a remainder.", "backend.strided.tiles",
		edit{"strided.c", "  bool innermost = dim == c->dims - 1;\n", `  bool innermost = dim == c->dims - 1;
  enum { SIDE = 32 };
  if (dim == c->dims - 2 && src_step == c->width && c->dst.step[dim + 1] == c->width && count >= SIDE && c->shape[dim + 1] >= SIDE) {
    int64_t columns = c->shape[dim + 1];
    for (int64_t top = 0; top < count; top += SIDE) {
      for (int64_t left = 0; left < columns && (top + SIDE <= count || left + SIDE <= columns); left += SIDE) {
        for (int64_t i = top; i < top + SIDE && i < count; i++) {
          for (int64_t j = left; j < left + SIDE && j < columns; j++) {
            memcpy(dst + i * dst_step + j * c->width, src + i * src_step + j * c->src.step[dim + 1], c->width);
          }
        }
      }
    }
    return;
  }
`}),
	inC("strided-bounds-let-opposite-steps-cancel",
		"A strided copy checks only its first and its last element, so steps of opposite signs hide elements outside the region.",
		"backend.strided.malformed",
		edit{"strided.c", "  int64_t all_bits = side->first | r->offset;\n",
			"  __int128 last = low;\n  int64_t all_bits = side->first | r->offset;\n"},
		edit{"strided.c", "    all_bits |= side->step[i];\n",
			"    last += (__int128)side->step[i] * (c->shape[i] - 1);\n    all_bits |= side->step[i];\n"},
		edit{"strided.c", "if (low < 0 || high > r->size)",
			"if (side->first < 0 || side->first > r->size - c->width || last < 0 || last > r->size - c->width)"}).withMandatoryProbes(),
	inC("long-sums-are-rounded-between-panels",
		"A product with a k of over 512 keeps its partial sums in the type of C between panels, so it rounds more than once.",
		"backend.blas.sizes",
		edit{"blas.c", "    for (int j = 0; j < columns; j++) line[j] = element(&q->b, batch, p, left + j);\n",
			`    if (p > 0 && p % 512 == 0) {
      float partial[1];
      uint16_t narrow[1];
      matrices spill = {q->c.type == FLOAT32 ? (void *)partial : (void *)narrow, q->c.type, 0, 0, 0};
      for (int i = 0; i < rows; i++) {
        for (int j = 0; j < columns; j++) {
          set_element(&spill, 0, 0, 0, sums[i][j]);
          sums[i][j] = element(&spill, 0, 0, 0);
        }
      }
    }
    for (int j = 0; j < columns; j++) line[j] = element(&q->b, batch, p, left + j);
`}),
	inC("batch-with-one-b-is-folded-over-gaps-in-c",
		"A batch with one B and a dense A is run as one tall product, which ignores a gap between the matrices of C.", "backend.blas.batches",
		edit{"blas.c", "  return submit_call(d, call->stream, run_gemm,",
			`  if (g->batch > 1 && g->b.batch_stride == 0 && !g->a.column_major && g->a.batch_stride == g->m * g->a.stride &&
      g->c.batch_stride >= g->m * g->c.stride) {
    q.g.m *= q.g.batch;
    q.g.batch = 1;
  }
  return submit_call(d, call->stream, run_gemm,`}).withMandatoryProbes(),
	inC("failed-grow-keeps-what-it-got",
		"Growing takes memory in steps, and keeps the steps that it got when it runs out of memory.", "backend.growing.exhausted",
		edit{"placement.c", "  bp_code code = grow_locked(d, b, r->size, error);\n", `  const int64_t stride = 32 << 20;
  bp_code code = r->size > TOTAL_MEMORY ? device_full(error) : BP_OK;
  while (code == BP_OK && b->usable < r->size) {
    code = grow_locked(d, b, r->size - b->usable > stride ? b->usable + stride : r->size, error);
  }
`}),
	inC("unprotect-frees-only-the-last-sealed-piece",
		"Making a range writable lifts only its latest seal, so earlier pieces that were placed read-only still fault.",
		"backend.placement.protect",
		edit{"placement.c", "    unseal(b);\n", `    seal *latest = b->seals;
    if (s) {
      unseal(b);
    } else if (latest) {
      b->seals = latest->next;
      free(latest);
    }
`}),
	inC("captured-kernel-keeps-read-only-view",
		"A launch that is captured while its output is read-only still faults in a replay after that has become writable.",
		"backend.placement.capture",
		edit{"capture.c", "  struct job *next;\n", "  bool sealed;\n  struct job *next;\n"},
		edit{"capture.c", "} else if (is_writable(&j->written)) {", "} else if (!j->sealed && is_writable(&j->written)) {"},
		edit{"launches.c", "  if (code == BP_OK) *j = take_draft(&draft, written_by(l));\n", `  if (code != BP_OK) return code;
  *j = take_draft(&draft, written_by(l));
  if (may_fault(&j->written)) {
    buffer *b = POINTER(buffer, j->written.memory);
    pthread_mutex_lock(&b->lock);
    for (const seal *s = b->seals; s; s = s->next) {
      j->sealed |= j->written.offset < s->end && s->start < j->written.offset + j->written.size;
    }
    pthread_mutex_unlock(&b->lock);
  }
`}).withMandatoryProbes(),
	inC("extended-launch-clamps-shared-memory",
		"An extended launch that asks for more than max-shared-bytes is given the limit, and not refused.", "backend.variant.extended-launches",
		edit{"launches.c", "  l.shared_bytes = config.shared_bytes;\n",
			"  l.shared_bytes = config.shared_bytes < MAX_SHARED_BYTES ? config.shared_bytes : MAX_SHARED_BYTES;\n"}),
	inC("struct-arguments-live-in-a-ring",
		"Struct arguments are kept in a ring of 256 slots that never waits, so later launches overwrite those still needed.",
		"backend.extended.held",
		edit{"capture.c", "  capture *captures;\n", "  capture *captures;\n  unsigned next_slot;\n  char slots[256][4096];\n"},
		edit{"launches.c", "static bool keep_structs(job *j,", "static bool keep_structs(bp_device *d, job *j,"},
		edit{"launches.c", "keep_structs(&j,", "keep_structs(d, &j,"},
		edit{"launches.c", "  char *values = memcpy(q + 1, call->payload, call->payload_size);\n", `  pthread_mutex_lock(&d->lock);
  char *values = FULL(d)->slots[FULL(d)->next_slot++ % COUNT(FULL(d)->slots)];
  pthread_mutex_unlock(&d->lock);
  if (call->payload_size > sizeof FULL(d)->slots[0]) values = (char *)(q + 1);
  memcpy(values, call->payload, call->payload_size);
`}),
	inC("growth-claims-opened-pieces",
		"Growing a range charges it with all that is usable, so freeing one with an opened piece gives back more than it took.",
		"backend.placement.accounting",
		edit{"placement.c", `b->charged += more;`, `b->charged = b->usable;`},
	),
	inC("large-zero-fill-discards-pages",
		"A large fill with zeros discards whole pages instead of writing them, which leaves shareable memory as it was.",
		"backend.variant.shareable-memory",
		edit{"common.h", "#include <time.h>\n", "#include <sys/mman.h>\n#include <time.h>\n#include <unistd.h>\n"},
		edit{"queues.c", "  const size_t largest_piece = 32768;\n", `  const size_t largest_piece = 32768;
  if (pattern == 0 && size >= 256 << 10) { /* Discarded pages come back as zeros. */
    size_t page = (size_t)sysconf(_SC_PAGESIZE), head = -(uintptr_t)dst % page, body = (size - head) / page * page;
    if (madvise(dst + head, body, MADV_DONTNEED) == 0) {
      memset(dst, 0, head);
      memset(dst + head + body, 0, size - head - body);
      return;
    }
  }
`},
	),
	inC("strided-alignment-checks-the-sum",
		"A strided copy checks the alignment of first plus the region's offset, and so accepts two misaligned values that add up.",
		"backend.strided.malformed",
		edit{"strided.c", "side->first | r->offset;", "(int64_t)((uint64_t)side->first + r->offset);"}),
	inC("struct-cached-by-checksum",
		"A large struct is not uploaded again if its words have the sum of the last one's.", "backend.launch.structs",
		edit{"capture.c", "  uint64_t last_capture_id;\n", `  uint64_t last_capture_id;
  char constants[4096]; /* The last large struct of a launch. */
  size_t constants_size;
  uint32_t constants_sum;
`},
		edit{"launches.c", "static bp_code launch_extended(", `static void upload_constants(bp_device *d, argument *a) {
  full_device *f = FULL(d);
  uint32_t sum = 0, word;
  for (size_t at = 0; at + sizeof word <= a->size; at += sizeof word) {
    memcpy(&word, (const char *)a->data + at, sizeof word);
    sum += word;
  }
  pthread_mutex_lock(&d->lock);
  if (f->constants_size != a->size || f->constants_sum != sum) {
    memcpy(f->constants, a->data, a->size);
    f->constants_size = a->size;
    f->constants_sum = sum;
  }
  memcpy(a->data, f->constants, a->size);
  pthread_mutex_unlock(&d->lock);
}

static bp_code launch_extended(`},
		edit{"launches.c", "  if (keep_structs(&j, call, struct_at)) return submit(d, call->stream, j, error);\n",
			`  if (keep_structs(&j, call, struct_at)) {
    queued_launch *q = j.work.data;
    for (size_t i = 0; i < call->region_count; i++) {
      if (struct_at[i] && q->args[i].size > 256) upload_constants(d, &q->args[i]);
    }
    return submit(d, call->stream, j, error);
  }
`}),
	inC("product-leaves-flush-to-zero",
		"A product turns on flush-to-zero for its stream's thread and leaves it on, so later kernels there lose subnormal numbers.",
		"backend.launch.arithmetic-stays",
		edit{"blas.c", "static void run_gemm(const task *t) {\n", `static void flush_subnormals(void) {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  uint64_t control;
  __asm__ volatile("mrs %0, fpcr" : "=r"(control));
  __asm__ volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

static void run_gemm(const task *t) {
  flush_subnormals();
`}).withMandatoryProbes(),
	inC("broadcast-tests-half-for-zero",
		"A broadcast of a 16-byte element whose first eight bytes are zero, such as an imaginary number, writes all zeros.",
		"backend.strided.regular",
		edit{"strided.c", "  /* Where all elements go to one place", `  if (innermost && src_step == 0 && dst_step == c->width) {
    uint64_t value = 0;
    memcpy(&value, src, c->width < 8 ? c->width : 8);
    if (value == 0) {
      memset(dst, 0, count * c->width);
      return;
    }
  }
  /* Where all elements go to one place`}).withMandatoryProbes(),
	inC("describe-lowers-shared-limit",
		"Describing a kernel for some shared memory makes that the kernel's limit, and later launches that ask for more are refused.",
		"backend.launch.declared-shared",
		edit{"kernels.c", "  kernel_function *function;\n",
			"  kernel_function *function;\n  uint32_t shared_limit; /* Zero stands for the device's. */\n"},
		edit{"probes.c", "static const builtin_kernel more_kernels[]", "static builtin_kernel more_kernels[]"},
		edit{"launches.c", "  DRAFT(draft);\n",
			`  uint32_t limit = __atomic_load_n(&POINTER(builtin_kernel, l->kernel)->shared_limit, __ATOMIC_RELAXED);
  if (limit && l->shared_bytes > limit) return fail(error, BP_INVALID_ARGUMENT, "the shared memory is beyond the kernel's limit");
  DRAFT(draft);
`},
		edit{"launches.c", "  *BP_RESULT(call, bp_kernel_info) =", `  int64_t wanted = BP_PAYLOAD(call, bp_block_shape)->shared_bytes;
  if (wanted > 0 && wanted <= MAX_SHARED_BYTES) { /* The occupancy depends on this attribute. */
    __atomic_store_n(&POINTER(builtin_kernel, call->handles[0])->shared_limit, (uint32_t)wanted, __ATOMIC_RELAXED);
  }
  *BP_RESULT(call, bp_kernel_info) =`}).withMandatoryProbes(),
	inC("growing-input-cut-at-launch",
		"A kernel's input in growing memory is cut to what is usable when the launch is queued or captured, whatever grows later.",
		"backend.growing.argument",
		edit{"launches.c", "  if (code == BP_OK) *j = take_draft(&draft, written_by(l));\n", `  if (code != BP_OK) return code;
  *j = take_draft(&draft, written_by(l));
  queued_launch *q = j->work.data;
  for (size_t i = 0; i < l->arg_count; i++) { /* Writes are checked when they run, but a read would fault. */
    const bp_region *r = &l->args[i].region;
    buffer *b = POINTER(buffer, r->memory);
    if (!b || b->kind != GROWING || (int)i == facts_of(POINTER(builtin_kernel, l->kernel))->output) continue;
    pthread_mutex_lock(&b->lock);
    int64_t room = b->usable > r->offset ? b->usable - r->offset : 0;
    pthread_mutex_unlock(&b->lock);
    if (room < r->size) q->args[i].size = (size_t)room;
  }
`}),
}
