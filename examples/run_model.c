/* Runs a compiled model on raw arrays.

       tilewright compile resnet18.onnx -o model.so
       cc examples/run_model.c -I. model.so -Wl,-rpath,'$ORIGIN' -o run_model
       ./run_model image.bin scores.bin

   It takes a number for each size that the model leaves open, then a file for each input, then one for each output. */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void fail(const char *problem, const char *detail) {
    fprintf(stderr, "%s%s%s\n", problem, *detail ? ": " : "", detail);
    exit(1);
}

static void check(int status, const model_instance *instance) {
    if (status != MODEL_OK) fail(model_status_text(status), model_last_error(instance));
}

static void describe(const char *role, const model_tensor *tensor) {
    printf("%s %s: %s [", role, tensor->name, tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++) printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    printf("]\n");
}

/* Gives NULL for an output whose shape only a run tells: the instance holds that one. */
static void *allocate(const model_tensor *tensor) {
    if (tensor->bytes < 0) return NULL;
    void *memory = malloc(tensor->bytes + 1);
    if (!memory) fail("out of memory", tensor->name);
    return memory;
}

static void read_file(const char *path, void *memory, size_t bytes) {
    FILE *file = fopen(path, "rb");
    if (!file) fail("can't read", path);
    if (fread(memory, 1, bytes, file) != bytes || fgetc(file) != EOF) fail("the file has the wrong length", path);
    fclose(file);
}

static void write_file(const char *path, const void *memory, size_t bytes) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(memory, 1, bytes, file) != bytes || fclose(file)) fail("can't write", path);
}

int main(int argc, char **argv) {
    if (argc != 1 + MODEL_SIZES + MODEL_INPUTS + MODEL_OUTPUTS) {
        fprintf(stderr, "usage: %s", argv[0]);
        for (int n = 0; n < MODEL_SIZES; n++) fprintf(stderr, " <%s>", model_size_name(n));
        fprintf(stderr, " <%d input files> <%d output files>\n", MODEL_INPUTS, MODEL_OUTPUTS);
        return 2;
    }
    char **input_paths = argv + 1 + MODEL_SIZES, **output_paths = input_paths + MODEL_INPUTS;

    /* C has no arrays of no elements, hence one more. */
    int64_t sizes[MODEL_SIZES + 1] = {0};
    void *inputs[MODEL_INPUTS + 1], *outputs[MODEL_OUTPUTS + 1];
    model_tensor tensor;
    for (int n = 0; n < MODEL_SIZES; n++) sizes[n] = atoll(argv[1 + n]);
    for (int n = 0; n < MODEL_INPUTS; n++) {
        check(model_input(n, sizes, &tensor), NULL);
        describe("input", &tensor);
        inputs[n] = allocate(&tensor);
        read_file(input_paths[n], inputs[n], tensor.bytes);
    }
    for (int n = 0; n < MODEL_OUTPUTS; n++) {
        check(model_output(n, sizes, &tensor), NULL);
        outputs[n] = allocate(&tensor);
    }

    model_instance *instance;
    check(model_create(0, &instance), NULL);
    check(model_run(instance, sizes, (const void *const *)inputs, outputs), instance);

    for (int n = 0; n < MODEL_OUTPUTS; n++) {
        check(model_output(n, sizes, &tensor), NULL);
        const void *data = outputs[n];
#ifdef MODEL_HAS_RESULT
        if (!data) check(model_result(instance, n, &tensor, &data), instance);
#endif
        describe("output", &tensor);
        write_file(output_paths[n], data, tensor.bytes);
        free(outputs[n]);
    }
    model_destroy(instance);
    for (int n = 0; n < MODEL_INPUTS; n++) free(inputs[n]);
    return 0;
}
