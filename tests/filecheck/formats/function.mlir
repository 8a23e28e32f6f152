// RUN: pir-opt %s --dist-to-dense --check-each | filecheck %s
// RUN: xdsl-opt %s -p dist-to-dense | pir-opt | filecheck %s

#mesh = #dist.mesh<[a = 2]>
!x = !dist.tensor<4x8xf32, #mesh, [shard(1)]>
!w = !dist.tensor<8x2xf32, #mesh, [shard(0)]>
func.func @main(%x: !x, %0: !w {pir.name = "weight"}) -> (tensor<4x2xf32>, !x {pir.name = "same"}) {
  %1 = pd_op.matmul(%x, %0) : tensor<4x2xf32>
  func.return %1, %x : tensor<4x2xf32>, !x
}

// CHECK:      pd_op.data() {{.*}}name = "x"} : tensor<4x4xf32>
// CHECK-NEXT: pd_op.data() {{.*}}name = "weight"} : tensor<4x2xf32>
// CHECK-NEXT: pd_op.matmul(%x, %weight)
// CHECK-NEXT: pd_op.all_reduce
// CHECK-NEXT: output_name = "out"}
// CHECK-NEXT: output_name = "same"}
