// RUN: OPT --propagate --partition | filecheck %s
// RUN: pir-opt %s --split-input-file --verify-diagnostics | filecheck %s --check-prefix=KEPT

#m = #dist.mesh<[a = 2, b = 2]>
!open = !dist.tensor<8x4xf32, #m, [shard(0), ?]>

// KEPT: !f32_8x4_S0_O = !dist.tensor<8x4xf32, #mesh, [shard(0), ?]>

// CHECK-LABEL: func.func @from_a_peer(%x: !f32_8x4_S0_S1, %y: !f32_8x4_R_S1) -> !f32_8x4_S0_S1
func.func @from_a_peer(%x: !open, %y: !dist.tensor<8x4xf32, #m, [replicate, shard(1)]>) -> tensor<8x4xf32> {
  %0 = pd_op.add(%x, %y) : tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}

// CHECK-LABEL: func.func @from_a_user(%x: !f32_8x4_S0_S1)
// CHECK-NOT:   dist.reshard
func.func @from_a_user(%x: !open) -> !dist.tensor<8x4xf32, #m, [shard(0), shard(1)]> {
  %0 = pd_op.relu(%x) : !open
  %1 = dist.reshard(%0) : !open
  %2 = pd_op.tanh(%1) : !dist.tensor<8x4xf32, #m, [shard(0), shard(1)]>
  return %2 : !dist.tensor<8x4xf32, #m, [shard(0), shard(1)]>
}

// The closed axis is resharded, and the open one stays as it comes.
// CHECK-LABEL: func.func @from_an_operand(%x: !f32_8x4_R_S1) -> !f32_8x4_S0_S1
func.func @from_an_operand(%x: !dist.tensor<8x4xf32, #m, [replicate, shard(1)]>) -> !open {
  %0 = dist.reshard(%x) : !open
  return %0 : !open
}

// CHECK-LABEL: func.func @from_nothing(%x: !f32_8x4_S0_R) -> !f32_8x4_S0_R
func.func @from_nothing(%x: !open) -> !open {
  return %x : !open
}

// -----

#m = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : tensor<8xf32>
// expected-error @below {{only a type can leave an axis open}}
%0 = pd_op.relu(%x) {op_dist_attr = #dist.op<#m, ([?]) -> ([?])>} : tensor<8xf32>
