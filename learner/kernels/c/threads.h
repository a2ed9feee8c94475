#pragma once

// Does the share numbered `share` of `shares` equal ones.
typedef void Work(void *context, int share, int shares);

// Returns when all shares are done. Few `multiplications` are not worth another thread.
void in_parallel(Work *work, void *context, double multiplications);

typedef struct { long first, end; } Range;

// What a share gets of one of `members` equal jobs that each have `size` items. Where shares and
// members are as many, each share gets one member whole, which then stays in its core's cache.
static inline Range range_of(int share, int shares, int member, int members, long size) {
    long bounds[2];
    for (int i = 0; i < 2; i++) {
        long place = size * members * (share + i) / shares - size * member;
        bounds[i] = place < 0 ? 0 : place > size ? size : place;
    }
    return (Range){bounds[0], bounds[1]};
}
