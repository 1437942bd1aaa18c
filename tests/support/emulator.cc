// The emulator's threads and barriers.
#include "emulator.h"

#include <pthread.h>
#include <sys/mman.h>

struct Barrier { unsigned waiting, generation; };
struct Cluster { pthread_barrier_t barrier; char* anchors[8]; };
struct Work { void (*body)(void**); void** parameters; int64_t grid, block, size, rank; Cluster* cluster; };

__thread Index threadIdx, blockIdx, blockDim;
static __thread struct {
  void (*body)(void**);
  void** parameters;
  void *stacks[1024], *scheduler;
  unsigned finished, turn, exchanges;
  Barrier block, warps[32];
  uint64_t lanes[2][1024];
  Cluster* cluster;
} state;

// The compiler cannot see into this, and so takes it that any memory may change.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);
asm(".pushsection .text; switch_stack:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret; .popsection");

// Odd blocks run their threads backward.
static unsigned thread_at(unsigned turn) { return blockIdx.x % 2 ? blockDim.x - 1 - turn : turn; }

// Runs the warp's next lane. The next warp gets its turn when a round of lanes has got through no exchange.
static void yield() {
  void** own = &state.stacks[threadIdx.x];
  if (++state.turn % 32 == 0) {
    if (state.warps[threadIdx.x / 32].generation != state.exchanges) state.turn -= 32;
    else if (state.finished == blockDim.x) switch_stack(own, state.scheduler);
    else if (state.turn == blockDim.x) state.turn = 0;
    state.exchanges = state.warps[thread_at(state.turn) / 32].generation;
  }
  threadIdx.x = thread_at(state.turn);
  switch_stack(own, state.stacks[threadIdx.x]);
}

static void meet(Barrier& barrier, unsigned count) {
  const unsigned generation = barrier.generation;
  if (++barrier.waiting == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

void __syncthreads() { meet(state.block, blockDim.x); }

void meet_warp() { meet(state.warps[threadIdx.x / 32], 32); }

// A lane may write for the next exchange before the others have read this one, so two sets take turns.
uint64_t exchange_bits(uint64_t bits, unsigned lane) {
  uint64_t* lanes = state.lanes[state.warps[threadIdx.x / 32].generation % 2] + threadIdx.x / 32 * 32;
  lanes[threadIdx.x % 32] = bits;
  meet_warp();
  return lanes[lane];
}

void tto::cluster_wait() {
  __syncthreads();
  if (threadIdx.x == 0) pthread_barrier_wait(&state.cluster->barrier);
  __syncthreads();
}

void* tto::address_in_block(void* local, unsigned rank) {
  return state.cluster->anchors[rank] + ((char*)local - (char*)&state);
}

static void fiber() {
  state.body(state.parameters);
  ++state.finished;
  for (;;) yield();
}

static void* run_blocks(void* given) {
  const Work& work = *(Work*)given;
  const size_t stack = 32768 + 320;  // A power of two apart, their tops would evict each other from the caches.
  char* memory = (char*)mmap(0, work.block * stack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  state.body = work.body, state.parameters = work.parameters, state.cluster = work.cluster;
  work.cluster->anchors[work.rank] = (char*)&state;
  blockDim.x = work.block;
  for (blockIdx.x = work.rank; blockIdx.x < work.grid; blockIdx.x += work.size) {
    for (unsigned t = 0; t < blockDim.x; ++t) {
      void** top = (void**)(memory + (t + 1) * stack);
      top[-2] = (void*)fiber;
      state.stacks[t] = top - 8;
    }
    state.finished = state.turn = 0;
    threadIdx.x = thread_at(0);
    state.exchanges = state.warps[threadIdx.x / 32].generation;
    switch_stack(&state.scheduler, state.stacks[threadIdx.x]);
  }
  munmap(memory, work.block * stack);
  return 0;
}

void run_grid(void (*body)(void**), void** parameters, int64_t grid, int64_t block, int64_t size) {
  assert(block > 0 && block <= 1024 && block % 32 == 0 && size <= 8 && grid % size == 0);
  Cluster cluster;
  pthread_barrier_init(&cluster.barrier, 0, size);
  pthread_t threads[8];
  Work work[8];
  for (int rank = 0; rank < size; ++rank)
    pthread_create(&threads[rank], 0, run_blocks, &(work[rank] = {body, parameters, grid, block, size, rank, &cluster}));
  for (int rank = 0; rank < size; ++rank) pthread_join(threads[rank], 0);
}
