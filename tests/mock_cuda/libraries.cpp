// The answers of cuDNN, cuBLAS and cuSPARSE that PyTorch or a test acts on.
// `building.py` writes a stub for each of their other functions.
#include <cudnn.h>

#include <algorithm>

struct cudnnTensorStruct {
    int rank, sizes[CUDNN_DIM_MAX];
};

// The weights of each layer and direction lie together: all matrices, and then all biases.
struct cudnnRNNStruct {
    int gates, inputs, hidden, outputs, layers, directions, element;

    int rows(int part) const { return part < 2 * gates ? hidden : outputs != hidden ? outputs : 0; }
    int columns(int layer, int part) const {
        if (part >= gates) return part < 2 * gates ? outputs : hidden;
        return layer < directions ? inputs : outputs * directions;
    }
    size_t matrix(int layer, int part) const {
        size_t offset = layer ? bias(layer - 1, 2 * gates) : 0;
        for (int each = 0; each < part; each++) offset += size_t(rows(each)) * columns(layer, each) * element;
        return offset;
    }
    size_t bias(int layer, int part) const { return matrix(layer, 2 * gates + 1) + part * hidden * element; }
};

template <typename Choice>
static cudnnStatus_t one_algorithm(int *count, Choice *best) {
    *count = 1, *best = {decltype(best->algo)(1)};
    best->determinism = CUDNN_DETERMINISTIC;
    return CUDNN_STATUS_SUCCESS;
}

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t) { return "the mock lacks this part of cuDNN"; }
size_t cublasLtGetVersion() { return CUDART_VERSION * 10; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value) {
    *value = which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
    return CUDNN_STATUS_SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *, int *count) {
    return *count = 1, 0;
}

void mock_library_call(const char *);

int cusparseSpMM(void *, int, int, void *, void *, void *, void *, void *, int, int algorithm, void *) {
    constexpr int COO_ALG2 = 2, CSR_ALG3 = 12;  // NVIDIA documents these two as deterministic.
    return mock_library_call(algorithm == COO_ALG2 || algorithm == CSR_ALG3 ? "cusparseSpMM, ordered" : "cusparseSpMM"), 0;
}

#define CHOOSES(name, First, Second, Last, Choice)                                                             \
    cudnnStatus_t name(cudnnHandle_t, First, Second, cudnnConvolutionDescriptor_t, Last, int, int *count, Choice *best) { \
        return one_algorithm(count, best);                                                                     \
    }
using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
CHOOSES(cudnnGetConvolutionForwardAlgorithm_v7, Tensor, Filter, Tensor, cudnnConvolutionFwdAlgoPerf_t)
CHOOSES(cudnnGetConvolutionBackwardDataAlgorithm_v7, Filter, Tensor, Tensor, cudnnConvolutionBwdDataAlgoPerf_t)
CHOOSES(cudnnGetConvolutionBackwardFilterAlgorithm_v7, Tensor, Tensor, Filter, cudnnConvolutionBwdFilterAlgoPerf_t)

cudnnStatus_t cudnnCreateTensorDescriptor(Tensor *tensor) { return *tensor = new cudnnTensorStruct{}, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnDestroyTensorDescriptor(Tensor tensor) { return delete tensor, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *rnn) { return *rnn = new cudnnRNNStruct{}, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) { return delete rnn, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t *size) { return *size = 16, CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnGetTensorNdDescriptor(Tensor tensor, int, cudnnDataType_t *, int *rank, int sizes[], int[]) {
    std::copy_n(tensor->sizes, *rank = tensor->rank, sizes);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t, cudnnRNNMode_t cell, cudnnRNNBiasMode_t,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t, cudnnDataType_t type,
                                       cudnnDataType_t, cudnnMathType_t, int inputs, int hidden, int projected,
                                       int layers, cudnnDropoutDescriptor_t, uint32_t) {
    const int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
    const int element = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
    *rnn = {gates, inputs, hidden, projected ? projected : hidden, layers, 1 + (direction == CUDNN_BIDIRECTIONAL), element};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t *size) {
    return *size = rnn->matrix(rnn->layers * rnn->directions, 0), CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int layer, size_t, const void *weights,
                                      int part, Tensor matrix, void **matrix_at, Tensor bias, void **bias_at) {
    if (matrix) *matrix = {3, {1, rnn->rows(part), rnn->columns(layer, part)}};
    if (bias) *bias = {3, {1, rnn->hidden, 1}};
    if (matrix_at) *matrix_at = (char *)weights + rnn->matrix(layer, part);
    if (bias_at) *bias_at = (char *)weights + rnn->bias(layer, part);
    return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
