/* DLPack 1.3's structs, so that building needs no package of it. A test holds them to the real header. */
#pragma once
#include <stdint.h>

typedef struct {
  int32_t type, id;
} dl_device;

typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} dl_dtype;

typedef struct {
  void *data;
  dl_device device;
  int32_t ndim;
  dl_dtype dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

typedef struct dl_managed {
  uint32_t major, minor;
  void *context;
  void (*deleter)(struct dl_managed *self);
  uint64_t flags;
  dl_tensor tensor;
} dl_managed;

typedef struct dl_legacy {
  dl_tensor tensor;
  void *context;
  void (*deleter)(struct dl_legacy *self);
} dl_legacy;

typedef void (*dl_set_error)(void *context, const char *kind, const char *message);

typedef struct dl_table {
  uint32_t major, minor;
  struct dl_table *previous;
  int (*allocate)(dl_tensor *prototype, dl_managed **out, void *context, dl_set_error set_error);
  int (*from_object)(void *object, dl_managed **out);
  int (*to_object)(dl_managed *managed, void **out);
  int (*view_object)(void *object, dl_tensor *out);
  int (*current_stream)(int32_t type, int32_t id, void **out);
} dl_table;

enum { DL_MAJOR = 1, DL_MINOR = 3, DL_CPU = 1, DL_COMPLEX = 5, DL_READ_ONLY = 1 };
