package faulty

// coreBugsInC are in the core contract of the C plugin.
var coreBugsInC = []Bug{
	inC("fill-with-equal-halves-becomes-memset",
		"A fill of width 4 whose two halves are equal is taken for a fill of one byte.", "backend.size.fill",
		edit{"queues.c", "  const size_t largest_piece = 32768;\n", `  const size_t largest_piece = 32768;
  if (width == 1 || (width == 4 && pattern >> 16 == (pattern & 0xffff))) {
    memset(dst, (int)(pattern & 0xff), size);
    return;
  }
`}).withMandatoryProbes(),
	inC("adjacent-copies-merge-despite-dependence",
		"A copy that continues the waiting copy before it is merged with that one, even if it reads what that one writes.",
		"backend.program.data",
		edit{"queues.c", "memcpy(t->dst, t->src, t->size);", "memmove(t->dst, t->src, t->size);"},
		edit{"queues.c", "  task *queued = (task *)malloc(sizeof(task));\n", `  task *last = s->head && s->head != s->tail ? s->tail : NULL;
  if (last && last->kind == COPY && t.kind == COPY && !last->finished && !t.finished && last->dst + last->size == t.dst &&
      last->src + last->size == t.src) {
    last->size += t.size;
    return BP_OK;
  }
  task *queued = (task *)malloc(sizeof(task));
`}),
	inC("second-wait-in-a-row-for-an-event-is-dropped",
		"A wait is dropped if the stream's last queued step waits for the same event, although that was recorded again since.",
		"backend.program.waits",
		edit{"queues.c", "  fence *awaited;              /* WAIT. */\n", "  fence *awaited;\n  bp_event event_handle;\n"},
		edit{"queues.c", "  if (f && (!f->done || f->result.code != BP_OK)) code = enqueue_wait_locked(POINTER(stream, on), f, error);\n",
			`  stream *s = POINTER(stream, on);
  bool repeated = s->head && s->tail->event_handle == handle;
  if (f && !repeated && (!f->done || f->result.code != BP_OK)) {
    code = enqueue_wait_locked(s, f, error);
    if (code == BP_OK) s->tail->event_handle = handle;
  }
`}).withMandatoryProbes(),
	inC("timed-record-on-idle-stream-loses-failure",
		"An event with timing that is recorded on an idle, marked stream completes without the failure.", "backend.failure.later-work",
		edit{"events.c", "    f->result = s->mark;\n", ""}),
	inC("elapsed-takes-start-for-complete",
		"Elapsed checks only that the end is complete, and gives a time while the start is unfinished on another stream.",
		"backend.timing.either-pending",
		edit{"events.c", "  if (code == BP_OK) code = time_of_locked(POINTER(full_event, end), &to, error);\n",
			"  if (code == BP_OK || code == BP_NOT_READY) code = time_of_locked(POINTER(full_event, end), &to, error);\n"}),
	inC("replay-stops-at-its-first-failure",
		"Once work in a replay has failed, the rest of that replay does not run.", "backend.failure.graph",
		edit{"capture.c", "    for (const job *inner = j->replayed->first; inner; inner = inner->next) run_job(inner, owner);\n",
			`    bool marked = is_marked(owner);
    for (const job *inner = j->replayed->first; inner && is_marked(owner) == marked; inner = inner->next) run_job(inner, owner);
`},
		edit{"capture.c", "/* ---- Running jobs ---- */\n", `static bool is_marked(stream *s) {
  pthread_mutex_lock(&s->device->lock);
  bool marked = s->mark.code != BP_OK;
  pthread_mutex_unlock(&s->device->lock);
  return marked;
}
`}),
	inC("capture-ends-with-work-after-the-join",
		"A capture ends well if each joined stream was waited for once, even if it captured more work after that.", "backend.graph.unjoined",
		edit{"capture.c", "end->counts[i] < c->members[i].reached.counts[i]", "end->counts[i] == 0"}).withMandatoryProbes(),
	inC("opened-memory-keeps-its-descriptor",
		"Freeing memory that was opened from a file leaves the plugin's copy of the descriptor open.", "backend.sharing.durable",
		edit{"buffers.c", "if (b->kind == SHARED) close(b->fd);", "if (b->kind == SHARED && !b->opened) close(b->fd);"},
		edit{"buffers.c", "  seal *seals;\n", "  seal *seals;\n  bool opened;\n"},
		edit{"buffers.c", ".fd = own,", ".fd = own, .opened = true,"}),
	inC("grid-depth-is-cut-to-sixteen-bits",
		"A grid's z is narrowed to 16 bits before it is checked, so a launch beyond max-grid-z is cut down and not refused.",
		"backend.launch.grid-limits",
		edit{"launch.c", "l->grid[2] > MAX_GRID_Z", "(uint16_t)l->grid[2] > MAX_GRID_Z"},
		edit{"launch.c", "  memcpy(q.grid, l->grid, sizeof q.grid);\n",
			"  memcpy(q.grid, l->grid, sizeof q.grid);\n  q.grid[2] = (uint16_t)q.grid[2];\n"}).withMandatoryProbes(),
	inC("recycled-event-remembers-a-capture",
		"A new event reuses a destroyed one without forgetting its record in a capture, so it does not count as complete.",
		"backend.order.fresh-handles",
		edit{"capture.c", "  uint64_t last_capture_id;\n", "  uint64_t last_capture_id;\n  void *spare_event;\n"},
		edit{"events.c", "  full_event *e = NEW(full_event);\n", `  pthread_mutex_lock(&d->lock);
  full_event *e = FULL(d)->spare_event;
  FULL(d)->spare_event = NULL;
  pthread_mutex_unlock(&d->lock);
  if (!e) e = NEW(full_event);
`},
		edit{"events.c", "  return destroy_event(d, handle, error);\n", `  full_event *e = POINTER(full_event, handle);
  e->captured = (point){NULL, 0};
  pthread_mutex_lock(&d->lock);
  drop_locked(e->base.latest);
  e->base.latest = NULL;
  free(FULL(d)->spare_event);
  FULL(d)->spare_event = e;
  pthread_mutex_unlock(&d->lock);
  return BP_OK;
`},
		edit{"whole.c", "static bp_plugin all_entries;\n", `static bp_plugin all_entries;

static bp_code close_one(bp_device *d, bp_error *error) {
  free(FULL(d)->spare_event);
  return close_device(d, error);
}
`},
		edit{"whole.c", "  p->open = open_one;\n", "  p->open = open_one;\n  p->close = close_one;\n"}),
	inC("freed-range-gives-back-only-its-last-piece",
		"Each placed piece replaces the count of what its range holds, so freeing the range leaks all but the last.", "backend.leak.placement",
		edit{"placement.c", "range->charged += piece->charged;", "range->charged = piece->charged;"}),
	inC("strided-steps-are-ints",
		"A strided copy runs with steps of 32 bits, so one of 2 GiB or more, as in large pinned memory, reaches the wrong element.",
		"backend.large.pinned",
		edit{"strided.c", `c->shape[dim], dst_step =`, `c->shape[dim];
  int dst_step =`},
	).withMandatoryProbes(),
	inC("batched-callback-jumps-before-a-record",
		"Consecutive callbacks are run as one task even if an event was recorded between them, so the event waits for the later one.",
		"backend.program.callbacks",
		edit{"streams.c", "  q->fn(q->arg);\n",
			"  for (size_t i = 0; i <= t->size; i++) q[i].fn(q[i].arg); /* size counts those that were added. */\n"},
		edit{"streams.c", "  return code == BP_OK ? enqueue_call(d, s, run_callback, &q, sizeof q, error) : code;\n",
			`  if (code != BP_OK) return code;
  stream *on = POINTER(stream, s);
  pthread_mutex_lock(&d->lock);
  task *last = on->head && on->tail != on->head ? on->tail : NULL;
  queued_callback *batch = last && last->call == run_callback ? realloc(last->data, (last->size + 2) * sizeof q) : NULL;
  if (batch) {
    last->data = batch;
    batch[++last->size] = q;
  }
  pthread_mutex_unlock(&d->lock);
  return batch ? BP_OK : enqueue_call(d, s, run_callback, &q, sizeof q, error);
`}),
	inC("describe-subtracts-the-asked-shared-bytes",
		"A kernel's description gives the shared memory that is left beside the shape's, and not the most that a launch may add.",
		"backend.launch.occupancy",
		edit{"launches.c", ".max_shared_bytes = MAX_SHARED_BYTES};\n", `.max_shared_bytes = MAX_SHARED_BYTES};
  int64_t asked = BP_PAYLOAD(call, bp_block_shape)->shared_bytes;
  if (asked > 0 && asked <= MAX_SHARED_BYTES) BP_RESULT(call, bp_kernel_info)->max_shared_bytes -= asked;
`}),
	inC("captured-wait-for-older-record-undoes-newer",
		"In a capture, a wait for an older record of a stream replaces an earlier wait for a newer one, so a joined capture is refused.",
		"backend.program.forks",
		edit{"events.c", `  return m && merge(&m->reached, &e->captured) ? BP_OK : no_host_memory(error);`,
			`  if (!m || !merge(&m->reached, &e->captured)) return no_host_memory(error);
  /* The stream now depends on this point of the recording stream. */
  if (&c->members[e->recorder] != m) m->reached.counts[e->recorder] = e->captured.counts[e->recorder];
  return BP_OK;`},
		edit{"events.c", `  bool timing;`, `  bool timing;
  size_t recorder; /* The member that made the latest captured record. */`},
		edit{"events.c", `  e->captured = here;`, `  e->captured = here;
  e->recorder = m - c->members;`},
	).withMandatoryProbes(),
	inC("second-open-resets-memory-count",
		"The allocated bytes are counted by ordinal, and every open zeroes the count, also while another runtime has memory there.",
		"backend.size.accounting",
		edit{"common.h", `  int64_t allocated; /* In bytes. */`, `  int ordinal;`},
		edit{"memory.c", `/* Counts size more bytes`, `static int64_t allocated_on[2]; /* In bytes, for each ordinal. */
static pthread_mutex_t counts_lock = PTHREAD_MUTEX_INITIALIZER;

/* Counts size more bytes`},
		edit{"memory.c", `  pthread_mutex_lock(&d->lock);
  bool fits = size <= TOTAL_MEMORY - d->allocated;
  if (fits) d->allocated += size;
  pthread_mutex_unlock(&d->lock);`, `  pthread_mutex_lock(&counts_lock);
  bool fits = size <= TOTAL_MEMORY - allocated_on[d->ordinal];
  if (fits) allocated_on[d->ordinal] += size;
  pthread_mutex_unlock(&counts_lock);`},
		edit{"memory.c", `  pthread_mutex_lock(&d->lock);
  *free_bytes = TOTAL_MEMORY - d->allocated; /* VENDOR: ask the device, and drop the accounting. */
  pthread_mutex_unlock(&d->lock);`, `  pthread_mutex_lock(&counts_lock);
  *free_bytes = TOTAL_MEMORY - allocated_on[d->ordinal];
  pthread_mutex_unlock(&counts_lock);`},
		edit{"devices.c", `  *device = &d->base;`, `  d->base.ordinal = ordinal;
  pthread_mutex_lock(&counts_lock);
  allocated_on[ordinal] = 0;
  pthread_mutex_unlock(&counts_lock);
  *device = &d->base;`},
	),
	inC("graph-drops-fill-that-a-kernel-reads",
		"end_capture removes a fill that is filled over later, and overlooks that a kernel in between has it as an input.",
		"backend.order.inputs",
		edit{"capture.c", `static bp_code end_capture(`, `static bool touches(const task *fill, const char *start, size_t size) {
  return start && start < fill->dst + fill->size && fill->dst < start + size;
}

/* A fill is dead if one of the next jobs fills the same bytes, and none has used them before that. */
static bool is_dead_fill(const job *j) {
  if (j->replayed || j->work.kind != FILL) return false;
  int window = 16;
  for (const job *next = j->next; next && !next->replayed && window-- > 0; next = next->next) {
    if (next->work.kind == FILL && next->work.dst == j->work.dst && next->work.size == j->work.size) return true;
    if (touches(&j->work, next->work.src, next->work.size) || touches(&j->work, ADDRESS(&next->written), next->written.size)) break;
  }
  return false;
}
` + optimizeGraph}, callOptimizer,
	).withMandatoryProbes(),
	inC("replay-fails-on-stream-of-latest-launch",
		"A graph remembers one stream, so the failure of a replay marks the stream that the graph was launched on last.", "backend.failure.graph",
		edit{"capture.c", "  job *first, *last;\n", "  job *first, *last;\n  stream *_Atomic running_on;\n"},
		edit{"capture.c", "run_job(inner, owner);", "run_job(inner, j->replayed->running_on);"},
		edit{"capture.c", "  return submit(d, s, (job){.replayed",
			"  POINTER(graph, handle)->running_on = POINTER(stream, s);\n  return submit(d, s, (job){.replayed"},
	),
	inC("threads-of-a-block-wrap-at-32-bits",
		"The threads of a block are counted in 32 bits, so a block whose count wraps to a small number is accepted and cut down.",
		"backend.launch.grid-limits",
		edit{"launch.c", `  uint64_t plane = (uint64_t)l->block[0] * l->block[1];
  if (plane > MAX_BLOCK_THREADS || plane * l->block[2] > MAX_BLOCK_THREADS) {`,
			`  if (l->block[0] * l->block[1] * l->block[2] > MAX_BLOCK_THREADS) {`},
		edit{"launch.c", `  do {
    const char *failure = l->function(&c);
    if (failure) {
      fail_task(t, BP_WORK_FAILED, failure);
      return;
    }
    c.index++;
  } while (step(c.thread, l->block) || step(c.block, l->grid));`, `  uint32_t threads = l->block[0] * l->block[1] * l->block[2];
  do {
    for (uint32_t i = 0; i < threads; i++, c.index++, step(c.thread, l->block)) {
      const char *failure = l->function(&c);
      if (failure) {
        fail_task(t, BP_WORK_FAILED, failure);
        return;
      }
    }
  } while (step(c.block, l->grid));`}).withMandatoryProbes(),
	inC("free-of-placed-range-keeps-its-tail",
		"Freeing a range with placed pieces unmaps only the pieces, so the addresses after them stay taken.", "backend.size.successors",
		edit{"buffers.c", "  seal *seals;\n", "  seal *seals;\n  bool has_pieces;\n"},
		edit{"placement.c", "  range->usable += size;\n", "  range->usable += size;\n  range->has_pieces = true;\n"},
		edit{"buffers.c", "  if (b->kind != PINNED) munmap(b->base.bytes, b->base.size);",
			"  if (b->kind != PINNED) munmap(b->base.bytes, b->has_pieces ? b->usable : b->base.size);"}),
	inC("destroyed-stream-skips-last-wait",
		"A destroyed stream skips a wait that has no work behind it, so an event that was recorded after the wait completes early.",
		"backend.order.destroyed-waits",
		edit{"queues.c", "    wait_locked(s->device, t->awaited, -1);\n",
			"    if (t->next || !s->destroyed) wait_locked(s->device, t->awaited, -1);\n"}).withMandatoryProbes(),
	inC("block-depth-has-undeclared-limit",
		"A block that is over 64 threads deep in z is refused, as CUDA would, on a device that is no accelerator.",
		"backend.launch.grid-limits",
		edit{"launch.c", "  MAX_GRID_X = 1 << 24,\n", "  MAX_BLOCK_Z = 64,\n  MAX_GRID_X = 1 << 24,\n"},
		edit{"launch.c", "if (plane > MAX_BLOCK_THREADS || ",
			"if (plane > MAX_BLOCK_THREADS || l->block[2] > MAX_BLOCK_Z || "}).withMandatoryProbes(),
	inC("unload-spoils-open-captures",
		"Unloading a module spoils every open capture that has recorded a launch, even of another module's kernel.",
		"backend.graph.bystanders",
		edit{"capture.c", "  uint64_t id;\n", "  uint64_t id;\n  bool has_launches, spoiled;\n"},
		edit{"capture.c", "  g->last = kept;\n", "  g->last = kept;\n  if (kept->work.call == run_launch) c->has_launches = true;\n"},
		edit{"capture.c", "  } else if (all_waited_for(c)) {\n", `  } else if (c->spoiled) {
    drop_graph_locked(dissolve_locked(d, c));
    code = fail(error, BP_CAPTURE, "a module was unloaded during the capture");
  } else if (all_waited_for(c)) {
`},
		edit{"capture.c", "static bp_code launch_graph(", `/* A graph must not keep a kernel that is gone. */
static bp_code unload_captured_module(bp_device *d, bp_module module, bp_error *error) {
  pthread_mutex_lock(&d->lock);
  for (capture *c = FULL(d)->captures; c; c = c->next) c->spoiled |= c->has_launches;
  pthread_mutex_unlock(&d->lock);
  return unload_module(d, module, error);
}

static bp_code launch_graph(`},
		edit{"whole.c", "  p->kernel = find_probe;\n", "  p->unload_module = unload_captured_module;\n  p->kernel = find_probe;\n"}),
	inC("wait-for-own-record-is-dropped",
		"A stream's wait for an event that was recorded on that stream is dropped, so a failed record does not mark the stream again.",
		"backend.failure.marks-again",
		edit{"queues.c", "  fence *latest;\n", "  fence *latest;\n  uint64_t recorded_on; /* The serial number of that stream. */\n"},
		edit{"queues.c", "  bool destroyed;\n", "  bool destroyed;\n  uint64_t serial;\n"},
		edit{"queues.c", "  s->device = d;\n",
			"  s->device = d;\n  static uint64_t serials;\n  s->serial = __atomic_add_fetch(&serials, 1, __ATOMIC_RELAXED);\n"},
		edit{"queues.c", "    e->latest = end;\n", "    e->latest = end;\n    e->recorded_on = POINTER(stream, on)->serial;\n"},
		edit{"queues.c", "  /* A record that has failed is complete,",
			`  if (POINTER(event, handle)->recorded_on == POINTER(stream, on)->serial) f = NULL;
  /* A record that has failed is complete,`}).withMandatoryProbes(),
	inC("parked-stream-forgets-failure",
		"A stream that has been idle for a second is parked and reset, which loses a failure that nobody has asked for yet.",
		"backend.timing.long",
		edit{"queues.c", "      pthread_cond_wait(&s->changed, &d->lock);", `      struct timespec limit;
      clock_gettime(CLOCK_REALTIME, &limit);
      limit.tv_sec++;
      if (pthread_cond_timedwait(&s->changed, &d->lock, &limit) != 0 && !s->head && !s->destroyed) {
        /* Park the stream: its queue goes back to the device, and the next task starts on a clean one. */
        s->tail = NULL;
        memset(&s->mark, 0, sizeof s->mark);
        pthread_cond_wait(&s->changed, &d->lock);
      }`}),
	inC("graph-drops-fill-that-kernel-reads",
		"A graph leaves out a fill that a later fill overwrites, also if a kernel between the two reads it.",
		"backend.order.inputs",
		edit{"capture.c", "static bp_code end_capture(", `/* Whether a fill is overwritten before a copy or a replay could read it. */
static bool is_dead_fill(const job *j) {
  if (j->replayed || j->work.kind != FILL || may_fault(&j->written)) return false;
  const job *later = j->next;
  for (int ahead = 0; later && ahead < 8; ahead++, later = later->next) {
    if (later->replayed || later->work.kind == COPY) return false;
    if (later->work.kind == CALL && later->work.call != run_launch) return false;
    if (later->work.kind == FILL && later->work.dst == j->work.dst && later->work.size >= j->work.size) return true;
  }
  return false;
}
` + optimizeGraph}, callOptimizer,
	).withMandatoryProbes(),
	inC("module-name-ends-at-nul", "Code is compared as a C string, so a module's name with a NUL and anything after it loads.",
		"backend.module.near-misses",
		edit{"launch.c", "if (strlen(m->name) == size && memcmp(m->name, name, size) == 0) return m;",
			"if (strlen(m->name) <= size && strncmp(m->name, (const char *)name, size) == 0) return m;"}),
	inC("folded-copy-loses-phase",
		"A captured copy out of what was just filled becomes a fill, whose pattern starts at its first byte wherever the source starts.",
		"backend.order.forwarded", edit{"capture.c", "  *(g->last ? &g->last->next : &g->first) = kept;\n",
			`  if (g->last && g->last->work.kind == FILL && !kept->replayed && kept->work.kind == COPY) {
    const task *filled = &g->last->work;
    task *t = &kept->work;
    if (t->src >= filled->dst && t->src + t->size <= filled->dst + filled->size && t->size >= filled->width) {
      t->kind = FILL;
      t->pattern = filled->pattern;
      t->width = filled->width;
    }
  }
  *(g->last ? &g->last->next : &g->first) = kept;
`}),
	inC("marked-stream-takes-no-time", "A timed record that is queued behind failed work completes without a time, so Elapsed is nonsense.",
		"backend.timing.every-record",
		edit{"events.c", "  struct timespec now;\n", `  if (t->owner) {
    pthread_mutex_lock(&t->owner->device->lock);
    bool failed = t->owner->mark.code != BP_OK;
    pthread_mutex_unlock(&t->owner->device->lock);
    if (failed) return;
  }
  struct timespec now;
`}),
}

// optimizeGraph takes the place of the start of end_capture. It removes each job that is_dead_fill picks, which a bug defines first.
const optimizeGraph = `
static graph *optimized(graph *g) {
  for (job **link = &g->first, *j; (j = *link);) {
    if (is_dead_fill(j)) {
      *link = j->next;
      free(j);
    } else {
      link = &j->next;
    }
  }
  return g;
}

static bp_code end_capture(`

// callOptimizer has end_capture use the function in optimizeGraph.
var callOptimizer = edit{"capture.c", "HANDLE(dissolve_locked(d, c));", "HANDLE(optimized(dissolve_locked(d, c)));"}
