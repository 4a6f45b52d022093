// The entry points of CBLAS, rocBLAS, cuBLAS, MIOpen and cuDNN that we call, for float32 in host memory, as their
// manuals describe them: column-major matrices, descriptors, a search before a convolution, workspaces and statuses.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, BAD_PARAMETER = 3, FAILED = 7, ALGORITHM = 5, SEARCH_BYTES = 4096, WORKSPACE_BYTES = 1024 };
int computed, live_descriptors, failing;
static int the_handle;

#define HANDLE(name) int name(void** handle) { *handle = &the_handle; return OK; }
HANDLE(rocblas_create_handle) HANDLE(cublasCreate_v2) HANDLE(miopenCreate) HANDLE(cudnnCreate)

#define GEMM(name, plain)                                                                                      \
  int name(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha, const float* a, int lda, \
           int64_t step_a, const float* b, int ldb, int64_t step_b, const float* beta, float* c, int ldc,      \
           int64_t step_c, int batch) {                                                                        \
    unsigned ta = op_a - plain, tb = op_b - plain;                                                             \
    if (handle != &the_handle || ta > 1 || tb > 1 || lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m)      \
      return BAD_PARAMETER;                                                                                    \
    for (; batch--; a += step_a, b += step_b, c += step_c)                                                     \
      for (int i = 0; i < m; i++)                                                                              \
        for (int j = 0; j < n; j++) {                                                                          \
          float sum = 0;                                                                                       \
          for (int p = 0; p < k; p++) sum += a[ta ? p + i * lda : i + p * lda] * b[tb ? j + p * ldb : p + j * ldb]; \
          c[i + j * ldc] = *alpha * sum + (*beta ? *beta * c[i + j * ldc] : 0);                                \
        }                                                                                                      \
    return computed++, failing ? FAILED : OK;                                                                  \
  }
GEMM(rocblas_sgemm_strided_batched, 111) GEMM(cublasSgemmStridedBatched, 0)

void cblas_sgemm(int order, int op_a, int op_b, int m, int n, int k, float alpha, const float* a, int lda,
                 const float* b, int ldb, float beta, float* c, int ldc) {
  if (order == 101) cblas_sgemm(102, op_b, op_a, n, m, k, alpha, b, ldb, a, lda, beta, c, ldc);
  else rocblas_sgemm_strided_batched(&the_handle, op_a, op_b, m, n, k, &alpha, a, lda, 0, b, ldb, 0, &beta, c, ldc, 0, 1);
}

typedef struct { int n, c, h, w, channels_last; } Tensor;
typedef struct { int pad_h, pad_w, stride_h, stride_w, gap_h, gap_w, flips, transposed, groups; } Conv;

#define DESCRIPTOR(maker, kind)                                                                          \
  int maker##Create##kind##Descriptor(void** d) { *d = calloc(1, sizeof(Conv)); return live_descriptors++, OK; } \
  int maker##Destroy##kind##Descriptor(void* d) { free(d); return live_descriptors--, OK; }
DESCRIPTOR(miopen, Tensor) DESCRIPTOR(miopen, Convolution)
DESCRIPTOR(cudnn, Tensor) DESCRIPTOR(cudnn, Filter) DESCRIPTOR(cudnn, Convolution)

int cudnnSetTensor4dDescriptor(Tensor* t, int format, int type, int n, int c, int h, int w) {
  *t = (Tensor){n, c, h, w, format};
  return type == 0 ? OK : BAD_PARAMETER;
}
int cudnnSetFilter4dDescriptor(Tensor* t, int type, int format, int k, int c, int h, int w) {
  return cudnnSetTensor4dDescriptor(t, format, type, k, c, h, w);
}
int miopenSet4dTensorDescriptor(Tensor* t, int type, int n, int c, int h, int w) {
  return cudnnSetTensor4dDescriptor(t, 0, type != 1, n, c, h, w);
}
int cudnnSetConvolution2dDescriptor(Conv* c, int ph, int pw, int sh, int sw, int gh, int gw, int mode, int type) {
  *c = (Conv){ph, pw, sh, sw, gh, gw, mode == 0, 0, 1};
  return type == 0 ? OK : BAD_PARAMETER;
}
int miopenInitConvolutionDescriptor(Conv* c, int mode, int ph, int pw, int sh, int sw, int gh, int gw) {
  *c = (Conv){ph, pw, sh, sw, gh, gw, 0, mode == 1, 1};
  return OK;
}
int cudnnSetConvolutionGroupCount(Conv* c, int groups) { return c->groups = groups, OK; }
int miopenSetConvolutionGroupCount(Conv* c, int groups) { return c->groups = groups, OK; }
int cudnnSetConvolutionMathType(Conv* c, int type) { return type == 3 ? OK : BAD_PARAMETER; }

static int at(const Tensor* t, int n, int c, int h, int w) {
  return t->channels_last ? ((n * t->h + h) * t->w + w) * t->c + c : ((n * t->c + c) * t->h + h) * t->w + w;
}
#define EACH(i, count) for (int i = 0; i < (count); i++)

int cudnnSoftmaxForward(void* handle, int algorithm, int mode, const float* alpha, Tensor* xd, const float* x,
                        const float* beta, Tensor* yd, float* y) {
  if (handle != &the_handle || mode != 1 || *alpha != 1 || *beta != 0) return BAD_PARAMETER;
  EACH(n, xd->n) EACH(h, xd->h) EACH(w, xd->w) {
    double sum = 0;
    EACH(c, xd->c) sum += exp(x[at(xd, n, c, h, w)]);
    EACH(c, xd->c) {
      double logarithm = x[at(xd, n, c, h, w)] - log(sum);
      y[at(yd, n, c, h, w)] = algorithm == 2 ? logarithm : exp(logarithm);
    }
  }
  return computed++, OK;
}
int miopenSoftmaxForward_V2(void* handle, const float* alpha, Tensor* xd, const float* x, const float* beta, Tensor* yd,
                            float* y, int algorithm, int mode) {
  return cudnnSoftmaxForward(handle, algorithm, mode, alpha, xd, x, beta, yd, y);
}

int cudnnConvolutionForward(void* handle, const float* alpha, Tensor* xd, const float* x, Tensor* wd, const float* w,
                            Conv* c, int algorithm, void* space, size_t bytes, const float* beta, Tensor* yd, float* y) {
  if (handle != &the_handle || algorithm != ALGORITHM || bytes < WORKSPACE_BYTES || *alpha != 1 || *beta != 0)
    return BAD_PARAMETER;
  memset(space, 0, bytes);
  memset(y, 0, sizeof(float) * yd->n * yd->c * yd->h * yd->w);
  Tensor *wide = c->transposed ? yd : xd, *narrow = c->transposed ? xd : yd;
  EACH(n, xd->n) EACH(k, wd->n) EACH(i, narrow->h) EACH(j, narrow->w) EACH(ch, wd->c) EACH(r, wd->h) EACH(s, wd->w) {
    int row = i * c->stride_h + r * c->gap_h - c->pad_h, column = j * c->stride_w + s * c->gap_w - c->pad_w;
    if (row < 0 || row >= wide->h || column < 0 || column >= wide->w) continue;
    int far = at(wide, n, k / (wd->n / c->groups) * wd->c + ch, row, column), near = at(narrow, n, k, i, j);
    float weight = w[c->flips ? at(wd, k, ch, wd->h - 1 - r, wd->w - 1 - s) : at(wd, k, ch, r, s)];
    y[c->transposed ? far : near] += x[c->transposed ? near : far] * weight;
  }
  return computed++, OK;
}

typedef struct { int algorithm, status; float time; size_t memory; int determinism, math, reserved[3]; } CudnnResult;
int cudnnGetConvolutionForwardAlgorithm_v7(void* handle, Tensor* xd, Tensor* wd, Conv* c, Tensor* yd, int wanted,
                                           int* count, CudnnResult* results) {
  *count = wanted < 2 ? wanted : 2;
  EACH(n, *count) results[n] = n ? (CudnnResult){ALGORITHM, OK} : (CudnnResult){1, FAILED};
  return OK;
}
int cudnnGetConvolutionForwardWorkspaceSize(void* handle, Tensor* xd, Tensor* wd, Conv* c, Tensor* yd, int algorithm,
                                            size_t* bytes) {
  return *bytes = WORKSPACE_BYTES, algorithm == ALGORITHM ? OK : BAD_PARAMETER;
}

typedef struct { int algorithm; float time; size_t memory; } MiopenResult;
int miopenConvolutionForwardGetWorkSpaceSize(void* handle, Tensor* wd, Tensor* xd, Conv* c, Tensor* yd, size_t* bytes) {
  return *bytes = SEARCH_BYTES, xd->n == yd->n ? OK : BAD_PARAMETER;
}
int miopenFindConvolutionForwardAlgorithm(void* handle, Tensor* xd, const float* x, Tensor* wd, const float* w, Conv* c,
                                          Tensor* yd, float* y, int wanted, int* count, MiopenResult* results,
                                          void* space, size_t bytes, bool exhaustive) {
  if (wanted < 1 || bytes < SEARCH_BYTES) return BAD_PARAMETER;
  memset(space, 0, bytes);
  *count = 1, *results = (MiopenResult){ALGORITHM, 0.5f, WORKSPACE_BYTES};
  return OK;
}
int miopenConvolutionForward(void* handle, const float* alpha, Tensor* xd, const float* x, Tensor* wd, const float* w,
                             Conv* c, int algorithm, const float* beta, Tensor* yd, float* y, void* space, size_t bytes) {
  return cudnnConvolutionForward(handle, alpha, xd, x, wd, w, c, algorithm, space, bytes, beta, yd, y);
}
