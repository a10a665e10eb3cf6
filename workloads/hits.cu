// Scores are normalised when they are next read, which saves a pass. The first iteration has no sum yet.
KERNEL gather(IN(int) starts, IN(int) links, IN(float) scores, IN(double) scores_sum, OUT(float) out, double *out_sum,
              long long n) {
    const float scale = *scores_sum > 0 ? 1 / *scores_sum : 1;
    double sum = 0;
    each_row<float, ROW_THREADS>(
        starts, n, [=](long long k) { return scores[__ldcs(links + k)]; },
        [&](long long row, float total) {
            __stcs(out + row, total * scale);
            sum += total * scale;
        });
    add_to(out_sum, sum);
}

KERNEL normalise(IN(float) raw, IN(double) sum, OUT(float) out, long long n) {
    const float scale = 1 / *sum;
    EACH(i, n) out[i] = raw[i] * scale;
}
