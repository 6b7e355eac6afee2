// Real spherical harmonics to degree 3, with the signs that splat files use.
#pragma once

#include "splat.h"

#define SH_0 0.282094792f
#define SH_1 0.488602512f
#define SH_2_XY 1.092548431f
#define SH_2_ZZ 0.315391565f
#define SH_2_XX 0.546274215f
#define SH_3_XXX 0.590043590f
#define SH_3_XYZ 2.890611443f
#define SH_3_XZZ 0.457045799f
#define SH_3_ZZZ 0.373176333f
#define SH_3_XXZ 1.445305721f

INLINE void harmonics(Vec3 direction, real basis[HARMONICS]) {
    const real x = direction.x, y = direction.y, z = direction.z;
    const real xx = x * x, yy = y * y, zz = z * z;
    basis[0] = uniform(SH_0);
    basis[1] = -SH_1 * y;
    basis[2] = SH_1 * z;
    basis[3] = -SH_1 * x;
    basis[4] = SH_2_XY * x * y;
    basis[5] = -SH_2_XY * y * z;
    basis[6] = SH_2_ZZ * (3.0f * zz - 1.0f);
    basis[7] = -SH_2_XY * x * z;
    basis[8] = SH_2_XX * (xx - yy);
    basis[9] = -SH_3_XXX * y * (3.0f * xx - yy);
    basis[10] = SH_3_XYZ * x * y * z;
    basis[11] = -SH_3_XZZ * y * (5.0f * zz - 1.0f);
    basis[12] = SH_3_ZZZ * z * (5.0f * zz - 3.0f);
    basis[13] = -SH_3_XZZ * x * (5.0f * zz - 1.0f);
    basis[14] = SH_3_XXZ * z * (xx - yy);
    basis[15] = -SH_3_XXX * x * (xx - 3.0f * yy);
}

// The gradient of sum(w[k] * basis[k]) along the unit sphere.
INLINE Vec3 harmonics_backward(Vec3 direction, const real w[HARMONICS]) {
    const real x = direction.x, y = direction.y, z = direction.z;
    const real xy = x * y, xz = x * z, yz = y * z, zz = z * z;
    const real flat = x * x - y * y, tall = 5.0f * zz - 1.0f;
    const Vec3 free =
        vec3(-SH_1 * w[3] + SH_2_XY * (y * w[4] - z * w[7]) + 2 * SH_2_XX * x * w[8] -
                 SH_3_XXX * (6.0f * xy * w[9] + 3.0f * flat * w[15]) + SH_3_XYZ * yz * w[10] -
                 SH_3_XZZ * tall * w[13] + 2 * SH_3_XXZ * xz * w[14],
             -SH_1 * w[1] + SH_2_XY * (x * w[4] - z * w[5]) - 2 * SH_2_XX * y * w[8] +
                 SH_3_XXX * (6.0f * xy * w[15] - 3.0f * flat * w[9]) + SH_3_XYZ * xz * w[10] -
                 SH_3_XZZ * tall * w[11] - 2 * SH_3_XXZ * yz * w[14],
             SH_1 * w[2] - SH_2_XY * (y * w[5] + x * w[7]) + 6 * SH_2_ZZ * z * w[6] +
                 SH_3_XYZ * xy * w[10] - 10 * SH_3_XZZ * (yz * w[11] + xz * w[13]) +
                 3 * SH_3_ZZZ * tall * w[12] + SH_3_XXZ * flat * w[14]);
    return plus_times(free, -dot(free, direction), direction);
}
