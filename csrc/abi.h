/* What a built op library and the runtime know of each other. Plain C, with no torch in it, so
 * a library serves every torch build, unless it holds a user's function on at::Tensors.
 *
 * A library exports `tto_main`, a tvm-ffi function over the op's arguments, outputs and scratch,
 * and `tto_services`, which the runtime fills in when it loads the library. One that also exports
 * `tto_only_uses_services` is called without tvm-ffi's stream and allocator being set. Bundles hold such
 * libraries, so no struct here may change: a new service needs a new table. */
#ifndef TTO_ABI_H_
#define TTO_ABI_H_

#include <stdint.h>
#include <tvm/ffi/c_api.h>

#define TTO_ABI_VERSION 1
#define TTO_MAX_DEVICES 64

/* Bytes in the library, and what each device made of them: a CUDA module, or a copy. */
typedef struct {
  const void* bytes;
  int64_t size;
  void* loaded[TTO_MAX_DEVICES];
} TtoBlob;

typedef struct {
  TtoBlob* image;
  const char* name;
  struct {
    void* function;
    int64_t shared_bytes; /* how much dynamic shared memory it has been granted */
  } loaded[TTO_MAX_DEVICES];
} TtoKernel;

/* A launch's flags. */
enum {
  TTO_COOPERATIVE = 1,
  TTO_DEPENDENT = 2,      /* It may start before the kernel ahead of it has ended. */
  TTO_REQUIRED_BLOCK = 4, /* The kernel has __block_size__, so its block and cluster are compiled in. */
  TTO_CLUSTERED = 8       /* It is launched in clusters, even if each is one block. */
};

/* The flags' upper 48 bits: the size, along axis 0 to 2, of larger clusters to form where there is room. */
#define TTO_PREFER_CLUSTER(axis, size) ((int64_t)((size) & 0x7fff) << (16 * (axis) + 16))
#define TTO_PREFERRED_CLUSTER(flags, axis) ((int)((flags) >> (16 * (axis) + 16) & 0x7fff))

typedef struct {
  int64_t grid[3], block[3], cluster[3], shared_bytes, flags;
} TtoLaunch;

enum {
  TTO_NONE,
  TTO_INT,
  TTO_FLOAT,
  TTO_BOOL,
  TTO_INTS,
  TTO_BOOLS,
  TTO_TENSOR,  /* a view of slot `i`: `list` holds its offset, `count` sizes and `count` strides */
  TTO_SLOT,    /* the tensor in slot `i`, as it is */
  TTO_COPY,    /* as TTO_LIST of one, for the operator to change: a copy is passed, and follows its results */
  TTO_LIST,    /* `list` points at `count` TtoArguments */
  TTO_TEXT,    /* `list` points at `count` bytes */
  TTO_DEVICE,  /* named by such text. With none, it is the call's own. */
  TTO_COMPLEX  /* `f`, and the bits of the imaginary part in `i` */
};

/* An argument of a torch operator. */
typedef struct {
  int32_t kind, count;
  int64_t i;
  double f;
  const int64_t* list;
} TtoArgument;

/* In place of a result's dtype: no kernel reads it, so it is kept as it comes, on any device, in any layout. */
#define TTO_OPAQUE (-1)

/* What a torch operator must return, with lists spread out. A size of -1 is filled in, and so is a number, as
 * shape[0]. A slot of -1 drops the result. */
typedef struct {
  int32_t slot, dtype, ndim;
  int64_t* shape;
  const int64_t* order; /* if not null, the result is permuted so before it is checked */
  void* data;
} TtoResult;

/* The `handle` of `tto_main`. `values` follows Signature.symbols. */
typedef struct {
  const int64_t* values;
  int32_t fault; /* an expression divided by zero or overflowed */
} TtoCall;

/* Tensors live in slots: the operands first, then temporaries. A dtype is a c10::ScalarType.
 * Those that return int give 0, or -1 with the error kept for the runtime to throw. */
typedef struct {
  int (*launch)(TtoKernel* kernel, const TtoLaunch* launch, void** parameters);
  int (*allocate)(int slot, int dtype, int ndim, const int64_t* shape, int zeroed, void** data);
  int (*constant)(int slot, int dtype, TtoBlob* blob, void** data);
  void (*release)(int slot);
  int (*call_operator)(const char* name, const char* overload, const TtoArgument* arguments,
                       int num_arguments, TtoResult* results, int num_results);
  void* (*allocate_workspace)(int device_type, int device_id, uint64_t bytes, int code, int bits);
  int (*free_workspace)(int device_type, int device_id, void* data);
} TtoServices;

/* An output that a function on at::Tensors gives. Bit i of `free_axes` is set if the size of its
 * i-th axis from the end depends on data. */
typedef struct {
  int32_t slot, is_returned; /* or else it is passed in */
  int64_t free_axes;
} TtoOutput;

/* `tensors` is an array of at::Tensor, by slot, and `results` a std::vector of them. It may throw. */
typedef void TtoTorchFunction(const TVMFFIAny* operands, void* tensors, void* results);

/* Exported, as `tto_torch_services`, only by a library that has C++ for one build of torch. */
typedef struct {
  int (*call)(const char* name, TtoTorchFunction* function, const TVMFFIAny* operands, const TtoOutput* outputs);
} TtoTorchServices;

#endif
