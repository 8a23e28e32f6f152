// RUN: pir-opt %s --propagate --check-each | pir-opt | filecheck %s
// RUN: xdsl-opt %s -p propagate | pir-opt | filecheck %s
// RUN: pir-opt %s --dist-to-dense | pir-opt --print-op-generic | pir-opt | filecheck %s --check-prefix=DENSE
// RUN: pir-opt %s --dist-to-dense -o %t.mlir
// RUN: pir-check --strict %s %t.mlir

#m = #dist.mesh<[mp = 2]>
!x = !dist.tensor<8x16xf32, #m, [shard(1)]>
!odd = !dist.tensor<3xf32, #m, [shard(0)]>

func.func private @helper(%a: !x) -> tensor<8x16xf32> {
  %0 = pd_op.tanh(%a) : tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}

// CHECK-NOT:   @helper
// CHECK-LABEL: func.func @first(%x: !f32_8x16_S1, %arg1: !f32_8x16_S1 {"pir.name" = "a.b"}) -> !f32_8x16_S1 attributes {"mine.note" = 1}
// CHECK-NEXT:    pd_op.tanh(%x)
// DENSE-LABEL: func.func @first({{.*}}: tensor<8x8xf32> {layout = #f32_8x16_S1
func.func @first(%x: !x, %y: !x {pir.name = "a.b"}) -> tensor<8x16xf32> attributes {mine.note = 1} {
  %0 = func.call @helper(%x) : (!x) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}

// Ranks whose shards differ in shape get a function each.
// CHECK-LABEL: func.func @main(%x: !f32_3_S0) -> (!f32_3_S0 {"pir.name" = "y"})
// DENSE-LABEL: func.func @main({{.*}}: tensor<2xf32> {{.*}} attributes {ranks = #dist.ranks<[0]>}
// DENSE-LABEL: func.func @"main.1"({{.*}}: tensor<1xf32> {{.*}} attributes {"pir.part_of" = @main, ranks = #dist.ranks<[1]>}
func.func @main(%x: !odd) -> (tensor<3xf32> {pir.name = "y"}) {
  %0 = pd_op.relu(%x) : tensor<3xf32>
  return %0 : tensor<3xf32>
}
