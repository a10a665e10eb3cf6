__device__ inline double ratio(IN(double) a, IN(double) b) { return *a / (*b + 1e-300); }

KERNEL begin(IN(double) b, OUT(double) r, OUT(double) p, double *rr, long long n) {
    double sum = 0;
    EACH(i, n) {
        r[i] = p[i] = b[i];
        sum += b[i] * b[i];
    }
    add_to(rr, sum);
}

KERNEL multiply(IN(int) starts, IN(int) columns, IN(double) values, IN(double) p, OUT(double) ap, double *pap, long long n) {
    double sum = 0;
    each_row<double, 4>(
        starts, n, [=](long long k) { return values[k] * p[columns[k]]; },
        [&](long long row, double product) {
            ap[row] = product;
            sum += p[row] * product;
        });
    add_to(pap, sum);
}

KERNEL update_residual(IN(double) rr, IN(double) pap, IN(double) ap, OUT(double) r, double *next_rr, long long n) {
    const double alpha = ratio(rr, pap);
    double sum = 0;
    EACH(i, n) {
        const double value = r[i] -= alpha * ap[i];
        sum += value * value;
    }
    add_to(next_rr, sum);
}

KERNEL update_solution(IN(double) rr, IN(double) pap, IN(double) p, OUT(double) x, long long n) {
    const double alpha = ratio(rr, pap);
    EACH(i, n) x[i] += alpha * p[i];
}

KERNEL update_direction(IN(double) next_rr, IN(double) rr, IN(double) r, OUT(double) p, long long n) {
    const double beta = ratio(next_rr, rr);
    EACH(i, n) p[i] = r[i] + beta * p[i];
}
