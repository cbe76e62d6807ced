"""The counter of compiled work, on a program small enough to count by hand."""

from tools.hlo import Program

TEXT = """
%copy_layer (p0: bf16[4,8,16], p1: s32[]) -> bf16[1,8,16] {
  %p0 = bf16[4,8,16]{2,1,0} parameter(0)
  %p1 = s32[] parameter(1)
  ROOT %part = bf16[1,8,16]{2,1,0} dynamic-slice(%p0, %p1, %p1, %p1), dynamic_slice_sizes={1,8,16}
}

%store (p0: f32[4,2,8], p1: f32[2,8], p2: s32[]) -> f32[4,2,8] {
  %p0 = f32[4,2,8]{2,1,0} parameter(0)
  %p1 = f32[2,8]{1,0} parameter(1)
  %p2 = s32[] parameter(2)
  %row = f32[1,2,8]{2,1,0} bitcast(%p1)
  ROOT %update = f32[4,2,8]{2,1,0} dynamic-update-slice(%p0, %row, %p2, %p2, %p2)
}

%body (state: (s32[], bf16[4,8,16], bf16[2,16], f32[4,2,8])) -> (s32[], f32[4,2,8]) {
  %state = (s32[], bf16[4,8,16]{2,1,0}, bf16[2,16]{1,0}, f32[4,2,8]{2,1,0}) parameter(0)
  %i = s32[] get-tuple-element(%state), index=0
  %stack = bf16[4,8,16]{2,1,0} get-tuple-element(%state), index=1
  %x = bf16[2,16]{1,0} get-tuple-element(%state), index=2
  %saved = f32[4,2,8]{2,1,0} get-tuple-element(%state), index=3
  %w = bf16[1,8,16]{2,1,0} fusion(%stack, %i), kind=kLoop, calls=%copy_layer
  %gemm = (f32[2,8]{1,0}, s8[4096]{0}) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul", CONFIG
  %y = f32[2,8]{1,0} get-tuple-element(%gemm), index=0
  %stored = f32[4,2,8]{2,1,0} fusion(%saved, %y, %i), kind=kLoop, calls=%store
  ROOT %next = (s32[], f32[4,2,8]{2,1,0}) tuple(%i, %stored)
}

ENTRY %main (start: (s32[], f32[4,2,8]), g: f32[10]) -> f32[10] {
  %start = (s32[], f32[4,2,8]{2,1,0}) parameter(0)
  %g = f32[10]{0} parameter(1)
  %loop = (s32[], f32[4,2,8]{2,1,0}) while(%start), body=%body, backend_config={"known_trip_count":{"n":"4"}}
  %sum = f32[10]{0} all-reduce-start(%g), to_apply=%add
  ROOT %done = f32[10]{0} all-reduce-done(%sum)
}
""".replace(
    "CONFIG", 'backend_config={"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}}'
)


def test_kernels_count_as_often_as_they_run_and_only_for_the_bytes_that_they_touch():
    program = Program(TEXT)
    assert [(kernel.kind, kernel.runs, kernel.bytes) for kernel in program.kernels] == [
        ("other", 4, 256 + 4 + 256),
        ("matmul", 4, 64 + 256 + 64),
        ("other", 4, 64 + 4 + 64),
        ("collective", 1, 40),
    ]
    assert program.matmul_flops == 4 * (2 * 2 * 8 * 16)
    assert program.memory_bound_bytes == 4 * (516 + 384 + 132)
