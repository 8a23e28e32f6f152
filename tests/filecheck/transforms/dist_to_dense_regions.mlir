// RUN: OPT --dist-to-dense | filecheck %s

// A loop that starts from zeros carries the placement of what it yields. Its weight is gathered once, before it.
#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x6xf32, #mesh, [shard(0)]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<6x6xf32, #mesh, [shard(0)]>
%zeros = pd_op.full() {value = 0.0} : tensor<4x6xf32>
%first = pd_op.full() {value = 0.0} : tensor<f32>
%yes = pd_op.full() {value = 1.0} : tensor<i1>
%turns, %last = pd_op.while(%yes, %first, %zeros) : tensor<f32>, tensor<4x6xf32> ({
^bb0(%i: tensor<f32>, %h: tensor<4x6xf32>):
  %sum = pd_op.add(%h, %x) : tensor<4x6xf32>
  %product = pd_op.matmul(%sum, %w) : !dist.tensor<4x6xf32, #mesh, [shard(0)]>
  %next = pd_op.tanh(%product) : tensor<4x6xf32>
  %one = pd_op.full() {value = 1.0} : tensor<f32>
  %j = pd_op.add(%i, %one) : tensor<f32>
  %three = pd_op.full() {value = 3.0} : tensor<f32>
  %again = pd_op.less_than(%j, %three) : tensor<i1>
  pir.yield(%again, %j, %next)
})
pir.shadow_output(%last) {output_name = "y"}

// CHECK:      pd_op.all_gather(%w)
// CHECK:      pd_op.while({{.*}} : tensor<f32>, tensor<2x6xf32> ({
// CHECK-NOT:    pd_op.all_
// CHECK:        pd_op.matmul({{.*}} : tensor<2x6xf32>
// CHECK-NOT:    pd_op.all_
// CHECK:        pir.yield

// -----

// The condition is reduced before the branch, and a branch has a collective of its own.
#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #mesh, [shard(0)]>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%total = pd_op.sum(%x, %all) : tensor<f32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%flag = pd_op.greater_than(%total, %zero) : tensor<i1>
%y = pd_op.if(%flag) : tensor<4xf32> ({
  %0 = pd_op.softmax(%x) : tensor<4xf32>
  pir.yield(%0)
}, {
  %1 = pd_op.sin(%x) : tensor<4xf32>
  pir.yield(%1)
})
pir.shadow_output(%y) {output_name = "y"}

// CHECK: pd_op.all_reduce
// CHECK: pd_op.if({{.*}} : tensor<2xf32> ({
// CHECK:   pd_op.all_{{gather|reduce}}
// CHECK: }, {
// CHECK-NEXT: pd_op.sin(%x) : tensor<2xf32>

// -----

// Each stage keeps its own part of the body, and its own results.
#first = #dist.mesh<[x = 2]>
#second = #dist.mesh<[x = 2], ranks = [2, 3]>
%flag = pd_op.data() {name = "flag"} : tensor<i1>
%early = pir.parameter() {parameter_name = "early"} : !dist.tensor<4xf32, #first, [shard(0)]>
%late = pir.parameter() {parameter_name = "late"} : !dist.tensor<4xf32, #second, [shard(0)]>
%y = pd_op.if(%flag) : tensor<4xf32> ({
  %0 = pd_op.exp(%early) : tensor<4xf32>
  %1 = pd_op.add(%0, %late) : tensor<4xf32>
  pir.yield(%1)
}, {
  pir.yield(%late)
})
pir.shadow_output(%y) {output_name = "y"}

// CHECK:      #dist.ranks<[0, 1]>
// CHECK:      pd_op.if({{.*}}} ({
// CHECK-NEXT:   pd_op.exp(%early) : tensor<2xf32>
// CHECK-NEXT:   pd_op.send_v2
// CHECK-NEXT:   pir.yield()
// CHECK:      #dist.ranks<[2, 3]>
// CHECK:      pd_op.if({{.*}} : tensor<2xf32> ({
// CHECK-NEXT:   pd_op.recv_v2
// CHECK-NEXT:   pd_op.add
