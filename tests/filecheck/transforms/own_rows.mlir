// RUN: pir-opt %s --backward=seeded=true --own-rows | filecheck %s
// RUN: pir-opt %s --backward=seeded=true --own-rows --dist-to-dense | filecheck %s --check-prefix DENSE

#mesh = #dist.mesh<[tp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x8xf32, #mesh, [replicate]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<8x6xf32, #mesh, [shard(1)]>
%y = pd_op.matmul(%x, %w) : tensor<4x6xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK: %[[Y:.*]] = dist.reshard({{.*}} : !f32_4x6_S0
// CHECK-NEXT: pir.shadow_output(%[[Y]])
// CHECK-NEXT: name = "y@GRAD"{{.*}} : !f32_4x6_S0
// A weight's gradient has no rows.
// CHECK-NOT: dist.reshard

// DENSE: pd_op.all_to_all
// DENSE: name = "y@GRAD"{{.*}} : tensor<2x6xf32>
// DENSE: pd_op.all_to_all
// DENSE: pd_op.matmul_grad{{.*}} : none, tensor<8x3xf32>
