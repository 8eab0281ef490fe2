/* Stands in for cuBLAS and cuDNN, so that torch's own code in front of them checks each call. */
#include <stdint.h>

extern long simulated_launches;
extern int simulated_error;

#define EXECUTION_FAILED 13
#define ACCEPTS(name) int name(void) { return 0; }
#define LAUNCHES(name) int name(void) { simulated_launches++; return simulated_error ? EXECUTION_FAILED : 0; }
#define MAKES(name) int name(void **made) { *made = &simulated_launches; return 0; }
#define ANSWERS(name) int name(void *handle, int *mode) { *mode = 0; return 0; }

MAKES(cublasCreate_v2) ACCEPTS(cublasDestroy_v2)
ACCEPTS(cublasSetStream_v2) ACCEPTS(cublasSetWorkspace_v2) ACCEPTS(cublasSetSmCountTarget)
ACCEPTS(cublasSetMathMode) ANSWERS(cublasGetMathMode)
ACCEPTS(cublasSetPointerMode_v2) ANSWERS(cublasGetPointerMode_v2)
LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmStridedBatchedEx) LAUNCHES(cublasSgemmEx) LAUNCHES(cublasDotEx)
LAUNCHES(cublasSgemm_v2) LAUNCHES(cublasSgemmStridedBatched) LAUNCHES(cublasSgemv_v2) LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDgemm_v2) LAUNCHES(cublasDgemmStridedBatched) LAUNCHES(cublasDgemv_v2) LAUNCHES(cublasDdot_v2)

MAKES(cublasLtMatmulDescCreate) ACCEPTS(cublasLtMatmulDescSetAttribute) ACCEPTS(cublasLtMatmulDescDestroy)
MAKES(cublasLtMatrixLayoutCreate) ACCEPTS(cublasLtMatrixLayoutSetAttribute) ACCEPTS(cublasLtMatrixLayoutDestroy)
MAKES(cublasLtMatmulPreferenceCreate) ACCEPTS(cublasLtMatmulPreferenceSetAttribute) ACCEPTS(cublasLtMatmulPreferenceDestroy)
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}
LAUNCHES(cublasLtMatmul)

/* cuDNN plans its kernels on a real device. Torch asks for a handle once its checks have passed,
 * and `vendors.py` takes over from this error. */
#define NOT_INITIALIZED 1001
int cudnnCreate(void) { return NOT_INITIALIZED; }
