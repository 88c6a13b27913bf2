/* What the Go side needs of C. cgo cannot declare const parameters, so these
 * names let its exports match backplane.h. */
#include <stdlib.h>

#include "backplane.h"

typedef const char const_char;
typedef const void const_void;
typedef const int64_t const_int64;
typedef const uint32_t const_uint32;
typedef const uint64_t const_uint64;
typedef const backplane_request const_request;
typedef const backplane_param const_param;

/* Takes over text. */
void support_set_error(char *text);
int32_t support_produce(backplane_producer producer, void *context, const backplane_request *request, void **managed, int32_t *legacy);
