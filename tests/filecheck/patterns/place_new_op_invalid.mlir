// RUN: not PATTERN=PlaceNewOp 2>&1 | filecheck %s

pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "x"} : !dist.tensor<4x4xf32, #dist.mesh<[a = 2]>, [shard(0)]>
  %y = pd_op.data() {name = "y"} : !dist.tensor<4x4xf32, #dist.mesh<[a = 2], ranks = [1, 0]>, [shard(0)]>
  %0 = pd_op.add(%x, %y) : tensor<4x4xf32>
  pir.shadow_output(%0) {output_name = "z"}
})

// CHECK: pd_op.add has tensors on several meshes
