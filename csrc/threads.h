/* Host code that shares a CPU kernel's tasks among torch's threads. */

/* torch_parallel_for, which the runtime fills in. It runs a small loop on the calling thread, as it does any
 * inside another, and in a DataLoader's worker. */
TTO_EXPORT int (*tto_parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*work)(int64_t, int64_t, void*),
                                   void* context);

/* Runs the tasks from `begin` to `end`. Unless it gives 0, it has raised an error in its own thread. */
typedef int (*TtoTasks)(const void* arguments, int64_t begin, int64_t end);

typedef struct {
  TtoTasks tasks;
  const void* arguments;
  TVMFFIObjectHandle error; /* of one of the threads that failed */
} TtoJob;

static void tto_work(int64_t begin, int64_t end, void* context) {
  TtoJob* job = context;
  if (!job->tasks(job->arguments, begin, end)) return;
  TVMFFIObjectHandle error = 0;
  TVMFFIErrorMoveFromRaised(&error);
  TVMFFIObjectDecRef(__atomic_exchange_n(&job->error, error, __ATOMIC_ACQ_REL));
}

static inline int tto_share(TtoTasks tasks, const void* arguments, int64_t count, int64_t grain) {
  if (count <= grain || !tto_parallel_for) return tasks(arguments, 0, count);
  TtoJob job = {tasks, arguments, 0};
  if (tto_parallel_for(0, count, grain, tto_work, &job)) return tto_fail("RuntimeError", "torch's threads failed");
  if (!job.error) return 0;
  TVMFFIErrorSetRaised(job.error);
  TVMFFIObjectDecRef(job.error);
  return -1;
}
