// The null GPU's cuDNN. It accepts every problem, needs no workspace, and lays out a recurrent layer's weights.
#include <cudnn.h>
#include <stdlib.h>
#include <string.h>

#define GIVE(pointer, value) { *(pointer) = (value); return 0; }
#define CREATE(kind) cudnnStatus_t cudnnCreate##kind##Descriptor(cudnn##kind##Descriptor_t *made) GIVE(made, calloc(1, 64))

struct cudnnTensorStruct { int rows, columns; };
struct cudnnRNNStruct { int gates, directions, input, hidden, layers, itemsize; };

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return 13000; }
cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value)
    GIVE(value, which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL)
cudnnStatus_t cudnnCreate(cudnnHandle_t *library) GIVE(library, malloc(1))
CREATE(Tensor) CREATE(Filter) CREATE(Dropout) CREATE(RNN) CREATE(RNNData) CREATE(Activation) CREATE(CTCLoss)

// ----- Convolutions and attention. Each graph has one engine, without notes or knobs.

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *made)
    GIVE(made, malloc(1))

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
    cudnnBackendAttributeType_t type, int64_t wanted, int64_t *count, void *values) {
    int bytes = type == CUDNN_TYPE_INT64 ? 8 : type == CUDNN_TYPE_INT32 ? 4 : 0;
    int is_knob = name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
    if (count) *count = bytes || (type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !is_knob);
    if (values) memset(values, 0, wanted * bytes);
    return 0;
}

// ----- Batch norm

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t library,
    cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops, cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t z,
    cudnnTensorDescriptor_t y, cudnnTensorDescriptor_t scale, cudnnActivationDescriptor_t activation, size_t *size)
    GIVE(size, 0)
cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t library, cudnnBatchNormMode_t mode,
    cudnnBatchNormOps_t ops, cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t y, cudnnTensorDescriptor_t dy,
    cudnnTensorDescriptor_t dz, cudnnTensorDescriptor_t dx, cudnnTensorDescriptor_t scale,
    cudnnActivationDescriptor_t activation, size_t *size) GIVE(size, 0)
cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t library, cudnnBatchNormMode_t mode,
    cudnnBatchNormOps_t ops, cudnnActivationDescriptor_t activation, cudnnTensorDescriptor_t x, size_t *size)
    GIVE(size, 0)

// ----- Recurrent layers. For each layer and direction, the space holds its matrices and then their biases.

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t library, size_t *size) GIVE(size, 1024)

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t net, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t cell,
    cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction, cudnnRNNInputMode_t input_mode, cudnnDataType_t type,
    cudnnDataType_t precision, cudnnMathType_t math, int32_t input, int32_t hidden, int32_t projected,
    int32_t layers, cudnnDropoutDescriptor_t dropout, uint32_t flags)
    GIVE(net, ((struct cudnnRNNStruct){
        cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1, 1 + (direction == CUDNN_BIDIRECTIONAL), input, hidden,
        layers, type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2}))

static int columns_of(cudnnRNNDescriptor_t net, int layer, int matrix) {
    return matrix >= net->gates ? net->hidden : layer < net->directions ? net->input : net->directions * net->hidden;
}

static size_t bytes_of_matrices(cudnnRNNDescriptor_t net, int layer, int count) {
    size_t columns = 0;
    for (int matrix = 0; matrix < count; matrix++) columns += columns_of(net, layer, matrix);
    return columns * net->hidden * net->itemsize;
}

static size_t bytes_of_layers(cudnnRNNDescriptor_t net, int count) {
    size_t bytes = (size_t)count * 2 * net->gates * net->hidden * net->itemsize;
    for (int layer = 0; layer < count; layer++) bytes += bytes_of_matrices(net, layer, 2 * net->gates);
    return bytes;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t library, cudnnRNNDescriptor_t net, size_t *size)
    GIVE(size, bytes_of_layers(net, net->layers * net->directions))

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t library, cudnnRNNDescriptor_t net, cudnnForwardMode_t mode,
    cudnnRNNDataDescriptor_t x, size_t *workspace, size_t *reserve) {
    if (reserve) *reserve = 256;
    GIVE(workspace, 256)
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t library, cudnnRNNDescriptor_t net, int32_t layer, size_t size,
    const void *space, int32_t matrix, cudnnTensorDescriptor_t weight, void **weight_at,
    cudnnTensorDescriptor_t bias, void **bias_at) {
    char *start = (char *)space + bytes_of_layers(net, layer);
    if (weight) *weight = (struct cudnnTensorStruct){net->hidden, columns_of(net, layer, matrix)};
    if (bias) *bias = (struct cudnnTensorStruct){net->hidden, 1};
    if (weight_at) *weight_at = start + bytes_of_matrices(net, layer, matrix);
    if (bias_at) *bias_at = start + bytes_of_matrices(net, layer, 2 * net->gates) + matrix * net->hidden * net->itemsize;
    return 0;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int wanted, cudnnDataType_t *type, int *rank,
    int sizes[], int strides[]) {
    sizes[0] = 1, sizes[1] = tensor->rows, sizes[2] = tensor->columns;
    GIVE(rank, 3)
}
