// Tiles are n×n, and a sparse one has per_row entries in each row. These kernels run in blocks of 256.
#define EACH_ROW_OF_WARP(row, n) for (int row = blockIdx.x * 8 + threadIdx.x / 32; row < n; row += gridDim.x * 8)

// Coordinates sorted by row to CSR: the first entry at or after each row.
KERNEL rows_to_starts(IN(int) rows, OUT(int) starts, int n, int per_row) {
    EACH(row, n + 1) {
        int low = 0, high = n * per_row;
        while (low < high) {
            const int middle = low + (high - low) / 2;
            if (rows[middle] < row) low = middle + 1;
            else high = middle;
        }
        starts[row] = low;
    }
}

KERNEL sparse_to_dense(IN(int) starts, IN(int) columns, IN(float) values, OUT(float) dense, int n, int) {
    EACH_ROW_OF_WARP(row, n)
    for (int k = starts[row] + threadIdx.x % 32; k < starts[row + 1]; k += 32) dense[row * n + columns[k]] = values[k];
}

KERNEL dense_to_sparse(IN(float) dense, OUT(int) starts, OUT(int) columns, OUT(float) values, int n, int per_row) {
    const int lane = threadIdx.x % 32;
    EACH(row, n + 1) starts[row] = row * per_row;
    EACH_ROW_OF_WARP(row, n) {
        int next = row * per_row;
        for (int first = 0; first < n; first += 32) {
            const float value = first + lane < n ? dense[row * n + first + lane] : 0;
            const unsigned filled = __ballot_sync(0xffffffffu, value != 0);
            const int at = next + __popc(filled & ((1u << lane) - 1));
            if (value != 0) columns[at] = first + lane, values[at] = value;
            next += __popc(filled);
        }
    }
}

// One block to a row of the result.
KERNEL sparse_times_dense(IN(int) starts, IN(int) columns, IN(float) values, IN(float) b, OUT(float) c, int n, int) {
    const int row = blockIdx.x, first = starts[row], end = starts[row + 1];
    for (int j = threadIdx.x; j < n; j += blockDim.x) {
        float sum = c[row * n + j];
#pragma unroll 4
        for (int k = first; k < end; k++) sum += values[k] * b[columns[k] * n + j];
        c[row * n + j] = sum;
    }
}
