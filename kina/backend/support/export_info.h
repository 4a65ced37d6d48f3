#ifndef KINA_EXPORT_INFO
#define KINA_EXPORT_INFO
typedef struct kina_leaf_info {
  const char *name;   // such as "p.layers.w" or "result.0"
  const char *dtype;  // such as "F32"
  int32_t rank, on_device;
  const int64_t *sizes;  // -1 for one that is known only at run time
  size_t bytes;          // 0 if there is such a size
} kina_leaf_info;

typedef struct kina_export_info {
  const char *name;  // NULL at the end of a list
  int32_t parameter_count, result_count;
  const kina_leaf_info *leaves;        // those of the parameters, then those of the result
  int32_t (*call)(void *const *data);  // takes the address of each leaf's dense data
} kina_export_info;
#endif
