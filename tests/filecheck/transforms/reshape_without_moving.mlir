// RUN: OPT --dist-to-dense | filecheck %s

#m = #dist.mesh<[dp = 2, sp = 4]>
!flat = !dist.tensor<16x6xf32, #m, [shard(0), shard(0)]>
!rows = !dist.tensor<2x8x6xf32, #m, [shard(0), shard(1)]>

// CHECK-LABEL: func.func @merged
// CHECK-NEXT:  pd_op.flatten(%x) {{.*}} : tensor<2x6xf32>
// CHECK-NEXT:  func.return
func.func @merged(%x: !rows) -> tensor<16x6xf32> {
  %0 = pd_op.flatten(%x) {start_axis = 0, stop_axis = 1} : tensor<16x6xf32>
  return %0 : tensor<16x6xf32>
}

// CHECK-LABEL: func.func @parted
// CHECK-NEXT:  value = [1, 2, 6]
// CHECK-NEXT:  pd_op.reshape(%x,
// CHECK-NEXT:  func.return
func.func @parted(%x: !flat) -> tensor<2x8x6xf32> {
  %s = pd_op.full_int_array() {value = [2, 8, 6]} : tensor<3xi64>
  %0 = pd_op.reshape(%x, %s) : tensor<2x8x6xf32>
  return %0 : tensor<2x8x6xf32>
}

// CHECK-LABEL: func.func @gradient
// CHECK-NEXT:  pd_op.reshape_grad(%x, %g)
// CHECK-NEXT:  func.return
func.func @gradient(%x: !rows, %g: !flat) -> tensor<2x8x6xf32> {
  %0 = pd_op.reshape_grad(%x, %g) : tensor<2x8x6xf32>
  return %0 : tensor<2x8x6xf32>
}

// With two rows each, a rank's elements are not one run of the flat tensor.
// CHECK-LABEL: func.func @must_move
// CHECK:       pd_op.all_to_all
func.func @must_move(%x: !dist.tensor<4x4x8xf32, #m, [shard(0), shard(1)]>) -> tensor<16x8xf32> {
  %0 = pd_op.flatten(%x) {start_axis = 0, stop_axis = 1} : tensor<16x8xf32>
  return %0 : tensor<16x8xf32>
}
