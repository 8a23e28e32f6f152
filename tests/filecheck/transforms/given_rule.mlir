// RUN: pir-opt %s --split-input-file --verify-diagnostics --dist-to-dense | filecheck %s

#m = #dist.mesh<[mp = 2]>
!x = !dist.tensor<4x8xf32, #m, [shard(1)]>
%x = pd_op.data() {name = "x"} : !x
%w = pd_op.data() {name = "w"} : tensor<8x6xf32>
%0 = "mine.product"(%x, %w) {sharding_rule = "mk,kn->mn reduce=sum linear=0|1"} : (!x, tensor<8x6xf32>) -> tensor<4x6xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK:      "mine.product"(%x, %w) {{.*}} : (tensor<4x4xf32>, tensor<4x6xf32>) -> tensor<4x6xf32>
// CHECK-NEXT: pd_op.all_reduce

// -----

#m = #dist.mesh<[mp = 2]>
!x = !dist.tensor<4x8xf32, #m, [shard(1)]>
%x = pd_op.data() {name = "x"} : !x
// expected-error @below {{the sharding rule of mine.copy gives 'operand 0' 3 factors, but it is 4x8xf32}}
%0 = "mine.copy"(%x) {sharding_rule = "abc->ab"} : (!x) -> tensor<4x8xf32>

// -----

#m = #dist.mesh<[mp = 2]>
!x = !dist.tensor<4x8xf32, #m, [shard(1)]>
%x = pd_op.data() {name = "x"} : !x
// expected-error @below {{the sharding rule of mine.copy has 2 operands, but the op has 1}}
%0 = "mine.copy"(%x) {sharding_rule = "ab,ab->ab"} : (!x) -> tensor<4x8xf32>

// -----

#m = #dist.mesh<[mp = 2]>
!x = !dist.tensor<4x8xf32, #m, [shard(1)]>
%x = pd_op.data() {name = "x"} : !x
// expected-error @below {{the sharding rule of mine.copy cannot have 'linear=x'}}
%0 = "mine.copy"(%x) {sharding_rule = "ab->ab linear=x"} : (!x) -> tensor<4x8xf32>
