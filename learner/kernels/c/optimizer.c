// One step of Adam or SOAP for all arrays of a model. See optimizer.py for the buffers' order.

#include "product.h"
#include "rows.h"
#include "threads.h"
#include "xla.h"

typedef struct { float rate, count, mean_decay, square_decay, eps, longest_gradient; } Options;

// The results are the buffers of `values`, `means` and `squares`. A basis may be empty.
typedef struct { Buffer *values, *means, *squares, *gradient, *inputs_basis, *outputs_basis; } Array;

typedef struct {
    Options options;
    // For the gradient's clipping, and for the moments' start at 0.
    float shrink, mean_factor, square_factor;
    Array *arrays;
    long count;
    // Two of each array that has a basis.
    float *room;
} Step;

// As multiplications of a product, for sharing out the work.
enum { COST_OF_AN_ENTRY = 32 };

static int is_rotated(const Array *array) {
    return size_of(array->inputs_basis) || size_of(array->outputs_basis);
}

static double cost(const Array *array) {
    long sides = array->inputs_basis->shape[0] + array->outputs_basis->shape[0];
    return (double)size_of(array->values) * (COST_OF_AN_ENTRY + 2 * sides);
}

// Moves the moments. The move goes to `moves`, or off the values if that is NULL.
INLINE void adam(const Step *step, const Array *array, const float *gradient, float *moves) {
    const Step s = *step;
    float *values = array->values->data, *means = array->means->data, *squares = array->squares->data;
    EACH_VECTOR(i, size_of(array->values)) {
        Floats g = load(gradient + i, left) * s.shrink;
        Floats mean = load(means + i, left) * s.options.mean_decay + g * (1 - s.options.mean_decay);
        Floats square = load(squares + i, left) * s.options.square_decay;
        square += g * g * (1 - s.options.square_decay);
        Floats move = mean * s.mean_factor / (root(square * s.square_factor) + s.options.eps);
        store(means + i, mean, left);
        store(squares + i, square, left);
        if (moves) store(moves + i, move, left);
        else store(values + i, load(values + i, left) - s.options.rate * move, left);
    }
}

// Into the bases or `back`. Each product goes to the half of `room` that does not hold its input.
static float *rotate(const Array *array, float *x, float *room, int back) {
    long rows = array->values->shape[0], columns = array->values->shape[1];
    for (int side = 0; side < 2; side++) {
        const Buffer *basis = side ? array->outputs_basis : array->inputs_basis;
        if (!size_of(basis)) continue;
        float *out = x == room ? room + rows * columns : room;
        Matrix turn = {basis->data, basis->shape[0], side == back};
        Matrix turned = plain(x, columns);
        if (side) multiply((Product){turned, turn, 0, out, columns, rows, columns, columns});
        else multiply((Product){turn, turned, 0, out, columns, rows, rows, columns});
        x = out;
    }
    return x;
}

static void soap(const Step *step, const Array *array, float *room) {
    long size = size_of(array->values);
    float *values = array->values->data, *moves = rotate(array, array->gradient->data, room, 0);
    adam(step, array, moves, moves);
    moves = rotate(array, moves, room, 1);
    EACH_VECTOR(i, size)
        store(values + i, load(values + i, left) - step->options.rate * load(moves + i, left), left);
}

static double total_cost(const Step *step) {
    double total = 0;
    for (long i = 0; i < step->count; i++) total += cost(step->arrays + i);
    return total;
}

// A share gets the arrays whose middles lie in its part of the total cost.
static void step_arrays(void *context, int share, int shares) {
    const Step *step = context;
    double total = total_cost(step), before = 0;
    float *room = step->room;
    for (const Array *array = step->arrays; array < step->arrays + step->count; array++) {
        long size = size_of(array->values);
        if (size && (int)((before + cost(array) / 2) / total * shares) == share) {
            if (is_rotated(array)) soap(step, array, room);
            else adam(step, array, array->gradient->data, 0);
        }
        before += cost(array);
        room += 2 * size * is_rotated(array);
    }
}

static float power(float base, float exponent) {
    float result = 1;
    for (long rest = exponent; rest; rest /= 2, base *= base)
        if (rest % 2) result *= base;
    return result;
}

EXPORTED void *optimizer_step(Call *call) {
    if (answers_version(call)) return 0;
    Buffer **in = call->arguments.buffers, **out = call->results.buffers;
    Options options = *(Options *)in[0]->data;
    Step step = {options, 1, 1 / (1 - power(options.mean_decay, options.count)),
                 1 / (1 - power(options.square_decay, options.count)),
                 (Array *)(in + 1), call->arguments.count / 6, out[0]->data};
    if (options.longest_gradient > 0) {
        float squares = 0;
        for (long i = 0; i < step.count; i++) {
            const Buffer *gradient = step.arrays[i].gradient;
            squares += dot(gradient->data, gradient->data, size_of(gradient));
        }
        float length = __builtin_sqrtf(squares);
        if (!(length < options.longest_gradient)) step.shrink = options.longest_gradient / length;
    }
    in_parallel(step_arrays, &step, total_cost(&step));
    return 0;
}
