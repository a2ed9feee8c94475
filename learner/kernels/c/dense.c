// The dense layers of several networks of one shape, forward and backward. See dense.py for the
// order of the buffers. Threads share out rows, and for the weights' gradients columns.

#include "product.h"
#include "rows.h"
#include "threads.h"
#include "xla.h"

typedef struct { int32_t layers, activation, narrowest_rounded, wants_inputs, wants_weights; } Options;

// A layer's numbers for each row, or the slopes for them. Without a norm, and but for SILU,
// `inner` is `outputs`. The slopes' `inner` holds each row's term of the gain's gradient.
typedef struct { float *outputs, *inner, *factors; } Rows;

typedef struct { float *w, *b, *gain; } Weights;

typedef struct {
    long inputs, width;
    int rounds;
    const float *x;
    Weights weights, gradients;
    Rows kept, slopes;
} Layer;

typedef struct {
    Options options;
    long members, rows;
    Layer *layers;
    float *input_slopes;
    double multiplications;
} Stacks;

// A gain is the vector that follows a bias.
static Weights next_weights(Buffer ***next, Buffer **end) {
    Weights weights = {(*next)[0]->data, (*next)[1]->data, 0};
    *next += 2;
    if (*next < end && (**next)->rank == 1) weights.gain = (*(*next)++)->data;
    return weights;
}

static float *take(float **room, long count) {
    float *taken = *room;
    *room += (count + 15) / 16 * 16;
    return taken;
}

static Rows next_rows(float **room, const Stacks *s, const Layer *layer) {
    Rows rows = {take(room, s->rows * layer->width)};
    int has_inner = layer->weights.gain || s->options.activation == SILU;
    rows.inner = has_inner ? take(room, s->rows * layer->width) : rows.outputs;
    rows.factors = take(room, s->rows);
    return rows;
}

// `buffers` begins with the inputs. `last` is (members, rows, outputs).
static Stacks lay_out(Options options, Layer *layers, Buffer **buffers, Buffer **end, Buffer *last,
                      float *kept) {
    Buffer *inputs = *buffers++;
    Stacks s = {options, last->shape[0], last->shape[1], layers};
    for (long member = 0; member < s.members; member++) {
        const float *x = inputs->data;
        if (inputs->shape[0] > 1) x += member * s.rows * inputs->shape[2];
        for (int depth = 0; depth < options.layers; depth++) {
            Layer *layer = layers++;
            *layer = (Layer){(*buffers)->shape[0], (*buffers)->shape[1], .x = x};
            layer->rounds = least(layer->inputs, layer->width) >= options.narrowest_rounded;
            layer->weights = next_weights(&buffers, end);
            if (depth < options.layers - 1) layer->kept = next_rows(&kept, &s, layer);
            else layer->kept.outputs = (float *)last->data + member * s.rows * layer->width;
            x = layer->kept.outputs;
            s.multiplications += (double)s.rows * layer->inputs * layer->width;
        }
    }
    return s;
}

INLINE void activate(const Layer *layer, Range rows, int activation) {
    const Rows kept = layer->kept;
    const float *gain = layer->weights.gain;
    const long width = layer->width;
    for (long row = rows.first; row < rows.end; row++) {
        float *inner = kept.inner + row * width, *outputs = kept.outputs + row * width;
        if (gain) kept.factors[row] = normalise(inner, width);
        EACH_VECTOR(j, width) {
            Floats x = load(inner + j, left);
            store(outputs + j, activated(activation, gain ? x * load(gain + j, left) : x), left);
        }
    }
}

// Turns the slopes for a layer's outputs into those for its product.
INLINE void activate_back(const Layer *layer, Range rows, int activation) {
    const Rows kept = layer->kept, slopes = layer->slopes;
    const float *gain = layer->weights.gain;
    const long width = layer->width;
    for (long row = rows.first; row < rows.end; row++) {
        long at = row * width;
        EACH_VECTOR(j, width) {
            Floats inner = load(kept.inner + at + j, left), g = gain ? load(gain + j, left) : all(1);
            Floats slope = activation_slope(activation, inner * g, load(kept.outputs + at + j, left));
            slope *= load(slopes.outputs + at + j, left);
            if (gain) store(slopes.inner + at + j, slope * inner, left);
            store(slopes.outputs + at + j, slope * g, left);
        }
        if (gain) normalise_back(slopes.outputs + at, kept.inner + at, kept.factors[row], width);
    }
}

// A constant activation lets the compiler make a loop for each.
#define WITH_ACTIVATION(function, layer, rows, activation) \
    UNROLLED for (int each = RELU; each <= SILU; each++)   \
        if (each == activation) function(layer, rows, each)

static void forward_rows(void *context, int share, int shares) {
    const Stacks *s = context;
    int count = s->options.layers;
    for (long i = 0; i < s->members * count; i++) {
        const Layer *layer = s->layers + i;
        Range rows = range_of(share, shares, i / count, s->members, s->rows);
        long inputs = layer->inputs, width = layer->width;
        int is_last = i % count == count - 1;
        float *out = is_last ? layer->kept.outputs : layer->kept.inner;
        if (width == 1)
            for (long row = rows.first; row < rows.end; row++)
                out[row] = dot(layer->x + row * inputs, layer->weights.w, inputs) + *layer->weights.b;
        else
            multiply((Product){plain(layer->x + rows.first * inputs, inputs),
                               plain(layer->weights.w, width), layer->weights.b,
                               out + rows.first * width, width,
                               rows.end - rows.first, inputs, width, layer->rounds});
        if (!is_last) WITH_ACTIVATION(activate, layer, rows, s->options.activation);
    }
}

static void backward_rows(void *context, int share, int shares) {
    const Stacks *s = context;
    int count = s->options.layers;
    for (long i = s->members * count - 1; i >= 0; i--) {
        const Layer *layer = s->layers + i;
        Range rows = range_of(share, shares, i / count, s->members, s->rows);
        long inputs = layer->inputs, width = layer->width;
        int is_first = i % count == 0;
        if (is_first && !s->options.wants_inputs) continue;
        float *out = is_first ? s->input_slopes + i / count * s->rows * inputs : layer[-1].slopes.outputs;
        multiply((Product){plain(layer->slopes.outputs + rows.first * width, width),
                           flipped(layer->weights.w, width), 0, out + rows.first * inputs, inputs,
                           rows.end - rows.first, width, inputs, layer->rounds});
        if (!is_first) WITH_ACTIVATION(activate_back, layer - 1, rows, s->options.activation);
    }
}

static void sum_rows(float *out, const float *table, long rows, long stride, long columns) {
    EACH_VECTOR(j, columns) {
        Floats even = {0}, odd = {0};
        for (long row = 0; row < rows; row += 2) {
            even += load(table + row * stride + j, left);
            if (row + 1 < rows) odd += load(table + (row + 1) * stride + j, left);
        }
        store(out + j, even + odd, left);
    }
}

static void backward_weights(void *context, int share, int shares) {
    const Stacks *s = context;
    int count = s->options.layers;
    for (long i = 0; i < s->members * count; i++) {
        const Layer *layer = s->layers + i;
        long inputs = layer->inputs, width = layer->width;
        Range vectors = range_of(share, shares, i / count, s->members, (width + LANES - 1) / LANES);
        long first = vectors.first * LANES, columns = least(vectors.end * LANES, width) - first;
        if (columns <= 0) continue;
        const float *slopes = layer->slopes.outputs + first;
        Weights out = layer->gradients;
        if (width == 1)  // A column is laid out as a row is, and a row fills the vectors.
            multiply((Product){plain(slopes, s->rows), plain(layer->x, inputs), 0, out.w, inputs,
                               1, s->rows, inputs});
        else
            multiply((Product){flipped(layer->x, inputs), plain(slopes, width), 0, out.w + first,
                               width, inputs, s->rows, columns, layer->rounds});
        sum_rows(out.b + first, slopes, s->rows, width, columns);
        if (out.gain) sum_rows(out.gain + first, layer->slopes.inner + first, s->rows, width, columns);
    }
}

EXPORTED void *dense_forward(Call *call) {
    if (answers_version(call)) return 0;
    Buffer **in = call->arguments.buffers, **out = call->results.buffers;
    Options options = *(Options *)in[0]->data;
    Layer layers[out[0]->shape[0] * options.layers];
    Stacks s = lay_out(options, layers, in + 1, in + call->arguments.count, out[0], out[1]->data);
    in_parallel(forward_rows, &s, s.multiplications);
    return 0;
}

EXPORTED void *dense_backward(Call *call) {
    if (answers_version(call)) return 0;
    Buffer **in = call->arguments.buffers, **out = call->results.buffers;
    Options options = *(Options *)in[0]->data;
    Layer layers[in[1]->shape[0] * options.layers];
    Stacks s = lay_out(options, layers, in + 3, in + call->arguments.count, in[1], in[2]->data);
    Buffer **end = out + call->results.count;
    float *room = (*out++)->data;
    if (options.wants_inputs) s.input_slopes = (*out++)->data;
    for (long i = 0; i < s.members * options.layers; i++) {
        int is_last = i % options.layers == options.layers - 1;
        // In place of the last layer's outputs, this call was given their slopes.
        layers[i].slopes = is_last ? layers[i].kept : next_rows(&room, &s, layers + i);
        if (options.wants_weights) layers[i].gradients = next_weights(&out, end);
    }
    in_parallel(backward_rows, &s, s.multiplications);
    if (options.wants_weights) in_parallel(backward_weights, &s, s.multiplications);
    return 0;
}
