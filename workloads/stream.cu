// The load of b disappears from the operations that do not use it.
#define STREAM(name, expression)                                                          \
    KERNEL name(IN(float) first, IN(float) second, OUT(float) out, float k, long long n) { \
        auto op = [=](float a, float b) { return expression; };                           \
        EACH(i, n / 4) {                                                                  \
            const float4 a = ((const float4 *)first)[i], b = ((const float4 *)second)[i]; \
            ((float4 *)out)[i] = make_float4(op(a.x, b.x), op(a.y, b.y), op(a.z, b.z), op(a.w, b.w)); \
        }                                                                                 \
        EACH(i, n % 4) out[n - 1 - i] = op(first[n - 1 - i], second[n - 1 - i]);          \
    }

STREAM(stream_copy, a)
STREAM(stream_scale, k * a)
STREAM(stream_add, a + b)
STREAM(stream_triad, a + k * b)
