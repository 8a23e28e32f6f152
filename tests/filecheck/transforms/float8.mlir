// RUN: pir-opt %s --float8 --backward --optimizer | pir-opt --check-each --zero=stage=3 --dist-to-dense | filecheck %s
// RUN: pir-opt %s --float8=scales=row | filecheck %s --check-prefix ROW
// RUN: not pir-opt %s --backward --float8 2>&1 | filecheck %s --check-prefix LATE

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<8x16xf32, #mesh, [shard(0)]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<16x32xf32, #mesh, [replicate]>
%head = pir.parameter() {parameter_name = "head"} : !dist.tensor<32x16xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %w) : tensor<8x32xf32>
%1 = pd_op.matmul(%0, %head) : tensor<8x16xf32>
%2 = pd_op.squared_l2_norm(%1) : tensor<1xf32>
pir.shadow_output(%2) {output_name = "loss"}

// The scale of the weight's shards is their maximum, and they travel in 8 bits. The head stays as it is.
// CHECK:      pir.float8_scale(%w)
// CHECK-NEXT: pd_op.all_reduce({{.*}}reduce_type = 1
// CHECK:      pd_op.all_gather({{.*}} : tensor<16x32xf8E4M3FN>
// CHECK:      pir.scaled_matmul({{.*}} : tensor<4x32xf32>
// CHECK:      pd_op.matmul(
// CHECK:      pir.quantize({{.*}} : tensor<4x32xf8E5M2>
// CHECK:      pir.scaled_matmul({{.*}}transpose_x = true

// ROW: pir.float8_scale(%x) {{.*}} : tensor<8x1xf32>
// ROW: pir.float8_scale(%w) {{.*}} : tensor<1x32xf32>
// LATE: error: --float8 needs a forward program
