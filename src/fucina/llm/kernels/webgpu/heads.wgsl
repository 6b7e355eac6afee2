// Turns four neighbouring elements of a head, and puts them in a pool of floats.
#include "common.wgsl"
#include "pages.wgsl"

#if TURNED
#view turns: vec4f

fn turn(quartet: vec4f, token: u32, element: u32) -> vec4f {
    let by = op.turns[(token * HEAD_SIZE + element) / 4];
    return quartet * by.xxzz + vec4f(-1, 1, -1, 1) * quartet.yxwz * by.yyww;
}
#else
fn turn(quartet: vec4f, token: u32, element: u32) -> vec4f { return quartet; }
#endif

#if KV_BITS == 16
#view pool: vec2u
#elif KV_BITS == 32
#view pool: vec4f
#endif

#if KV_BITS > 8
fn store_in_pool(quartet: vec4f, token: u32, head: u32, element: u32) {
    let position = u32(op.positions[token]);
    let start = head_page(token, position / PAGE, head) / (KV_BITS / 8);
    let index = start + (position % PAGE * HEAD_SIZE + element) / 4;
#if KV_BITS == 16
    op.pool[index] = narrow(quartet);
#else
    op.pool[index] = quartet;
#endif
}
#endif
