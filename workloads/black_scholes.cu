__device__ inline float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }

__device__ inline void option(float spot, float strike, float years, float rate, float volatility, float &call, float &put) {
    const float root = rsqrtf(years), spread = volatility * years * root;
    const float drift = (rate + 0.5f * volatility * volatility) * years;
    const float d1 = __fdividef(__logf(__fdividef(spot, strike)) + drift, spread);
    const float discounted = strike * __expf(-rate * years);
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread);
    put = call - spot + discounted;
}

KERNEL price(IN(float) spot, IN(float) strike, IN(float) years, OUT(float) call, OUT(float) put, float rate,
             float volatility, long long n) {
    if (n % 4) {  // batches then start off the 16-byte alignment that float4 needs
        EACH(i, n) option(spot[i], strike[i], years[i], rate, volatility, call[i], put[i]);
        return;
    }
    EACH(i, n / 4) {
        const float4 s = ((const float4 *)spot)[i], k = ((const float4 *)strike)[i], t = ((const float4 *)years)[i];
        float4 c, p;
        option(s.x, k.x, t.x, rate, volatility, c.x, p.x);
        option(s.y, k.y, t.y, rate, volatility, c.y, p.y);
        option(s.z, k.z, t.z, rate, volatility, c.z, p.z);
        option(s.w, k.w, t.w, rate, volatility, c.w, p.w);
        ((float4 *)call)[i] = c;
        ((float4 *)put)[i] = p;
    }
}
