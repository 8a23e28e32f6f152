// RUN: OPT --dist-to-dense | filecheck %s

#m = #dist.mesh<[mp = 2]>
!x = !dist.tensor<8x4xf32, #m, [shard(0)]>
func.func @branch(%x: !x, %flag: i1) -> tensor<8x4xf32> {
  %r = scf.if %flag -> (tensor<8x4xf32>) {
    %a = pd_op.relu(%x) : tensor<8x4xf32>
    scf.yield %a : tensor<8x4xf32>
  } else {
    %a = pd_op.tanh(%x) : tensor<8x4xf32>
    scf.yield %a : tensor<8x4xf32>
  }
  return %r : tensor<8x4xf32>
}

// CHECK-LABEL: func.func @branch
// CHECK-NEXT:  pd_op.if(%flag) {{.*}} : tensor<4x4xf32>

// -----

#m = #dist.mesh<[mp = 2]>
!x = !dist.tensor<8x4xf32, #m, [shard(0)]>
func.func @loop(%x: !x) -> tensor<8x4xf32> {
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %c6 = arith.constant 6 : index
  %y = pd_op.relu(%x) : tensor<8x4xf32>
  %r = scf.for %i = %c1 to %c6 step %c1 iter_args(%a = %y) -> (tensor<8x4xf32>) {
    %early = arith.cmpi slt, %i, %c3 : index
    %t = scf.if %early -> (tensor<8x4xf32>) {
      %sum = pd_op.add(%a, %x) : tensor<8x4xf32>
      scf.yield %sum : tensor<8x4xf32>
    } else {
      scf.yield %a : tensor<8x4xf32>
    }
    scf.yield %t : tensor<8x4xf32>
  }
  return %r : tensor<8x4xf32>
}

// CHECK-LABEL: func.func @loop
// CHECK-NOT:   arith
// CHECK:       pd_op.while({{.*}} : tensor<i64>, tensor<4x4xf32>
// CHECK:       pd_op.if
// CHECK-NOT:   pd_op.all_gather

// -----

#m = #dist.mesh<[mp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<8x4xf32, #m, [shard(0)]>
// expected-error @below {{scf.if depends on a scalar that cannot become a tensor}}
%flag = "mine.coin"() : () -> i1
scf.if %flag {
}

// -----

#m = #dist.mesh<[mp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<8x4xf32, #m, [shard(0)]>
%y = pd_op.relu(%x) : tensor<8x4xf32>
// expected-error @below {{mine.loop is unknown, so nothing says how placements enter and leave its regions}}
%r = "mine.loop"(%y) ({
^bb0(%a: tensor<8x4xf32>):
  "mine.yield"(%a) : (tensor<8x4xf32>) -> ()
}) : (tensor<8x4xf32>) -> tensor<8x4xf32>
