// RUN: pir-opt %s --backward --optimizer --gradient-merge="steps=2" -o %t.step.mlir
// RUN: filecheck %s < %t.step.mlir
// RUN: pir-opt %t.step.mlir --dist-to-dense -o %t.dense.mlir
// RUN: pir-check --strict %t.step.mlir %t.dense.mlir

#m = #dist.mesh<[dp = 2]>

// CHECK-LABEL: func.func @step(%x: !f32_8x4_S0
// CHECK-NEXT:    pir.startup
// CHECK:         pd_op.adamw_
func.func @step(%x: !dist.tensor<8x4xf32, #m, [shard(0)]>) -> tensor<f32> {
  %w = pir.parameter() {parameter_name = "w"} : tensor<4x4xf32>
  %0 = pd_op.matmul(%x, %w) : tensor<8x4xf32>
  %all = pd_op.full_int_array() {value = []} : tensor<0xi64>
  %1 = pd_op.mean(%0, %all) : tensor<f32>
  return %1 : tensor<f32>
}
