// Generated from the rule adan. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b111111;  // param, grad, exp_avg, exp_avg_sq, exp_avg_diff, neg_pre_grad
  static constexpr unsigned kWrites = 0b111101;  // param, exp_avg, exp_avg_sq, exp_avg_diff, neg_pre_grad
  static constexpr unsigned kHoldsSigned = 0b110000;  // exp_avg_diff, neg_pre_grad
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 6;

  struct Coefficients {
    float grad_factor_;
    bool first_step_;
    float beta1_;
    float gain_;
    float beta2_;
    float gain_2_;
    float beta3_;
    float square_gain_;
    float inverse_root_;
    float eps_;
    float step_size_;
    float diff_step_size_;
    float shrink_before_;
    float shrink_after_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double step_ = tensor.step();
    const bool first_step_ = step_ == 1.0;
    const double lr_ = tensor.option(4);
    const double beta1_ = tensor.option(5);
    const double step_size_ = lr_ / (1.0 - powi(beta1_, step_));
    const double beta2_ = tensor.option(6);
    const double diff_step_size_ = lr_ * beta2_ / (1.0 - powi(beta2_, step_));
    const double no_prox_ = tensor.option(7);
    const double weight_decay_ = tensor.option(8);
    const double shrink_before_ = select(no_prox_ != 0.0, 1.0 - lr_ * weight_decay_, 1.0);
    const double shrink_after_ = select(no_prox_ != 0.0, 1.0, 1.0 / (1.0 + lr_ * weight_decay_));
    const double max_grad_norm_ = tensor.option(1);
    const double grad_norm_ = tensor.grad_norm();
    const double eps_ = tensor.option(9);
    const double shared_ = max_grad_norm_ / (grad_norm_ + eps_);
    const double clipping_factor_ = select((shared_ < 1.0) || (shared_ != shared_), shared_, 1.0);
    const double clip_ = select(max_grad_norm_ != 0.0, select(clipping_factor_ == clipping_factor_, clipping_factor_, 0.0), 1.0);
    const double tensor_grad_norm_ = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm_ = tensor.option(3);
    const double padded_norm_ = tensor_grad_norm_ + 1e-06;
    const double own_clip_ = select(padded_norm_ <= max_tensor_grad_norm_, 1.0, select(max_tensor_grad_norm_ < padded_norm_, max_tensor_grad_norm_ / padded_norm_, 0.0));
    const double clip_2_ = select(max_tensor_grad_norm_ != 0.0, select((own_clip_ < clip_) || (own_clip_ != own_clip_), own_clip_, clip_), clip_);
    const double maximize_ = tensor.option(2);
    const double grad_scale_ = tensor.option(0);
    const double grad_factor_ = select(maximize_ != 0.0, clip_2_ * -1.0, clip_2_) / grad_scale_;
    const double gain_ = 1.0 - beta1_;
    const double gain_2_ = 1.0 - beta2_;
    const double beta3_ = tensor.option(10);
    const double square_gain_ = 1.0 - beta3_;
    const double correction_ = 1.0 - powi(beta3_, step_);
    const double inverse_root_ = 1.0 / root(correction_);
    k.grad_factor_ = float(grad_factor_);
    k.first_step_ = first_step_;
    k.beta1_ = float(beta1_);
    k.gain_ = float(gain_);
    k.beta2_ = float(beta2_);
    k.gain_2_ = float(gain_2_);
    k.beta3_ = float(beta3_);
    k.square_gain_ = float(square_gain_);
    k.inverse_root_ = float(inverse_root_);
    k.eps_ = float(eps_);
    k.step_size_ = float(step_size_);
    k.diff_step_size_ = float(diff_step_size_);
    k.shrink_before_ = float(shrink_before_);
    k.shrink_after_ = float(shrink_after_);
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * k.grad_factor_;
    const Floats neg_pre_grad_ = x[5];
    const Floats diff_ = select(k.first_step_, splat(float(0.0)), scaled_grad_ + neg_pre_grad_);
    const Floats exp_avg_ = x[2];
    const Floats new_exp_avg_ = k.beta1_ * exp_avg_ + k.gain_ * scaled_grad_;
    const Floats exp_avg_diff_ = x[4];
    const Floats new_exp_avg_diff_ = k.beta2_ * exp_avg_diff_ + k.gain_2_ * diff_;
    const Floats exp_avg_sq_ = x[3];
    const Floats sample_ = scaled_grad_ + k.beta2_ * diff_;
    const Floats new_exp_avg_sq_ = k.beta3_ * exp_avg_sq_ + k.square_gain_ * sample_ * sample_;
    const Floats new_neg_pre_grad_ = scaled_grad_ * float(-1.0);
    const Floats rms_ = root(new_exp_avg_sq_) * k.inverse_root_ + k.eps_;
    const Floats change_ = (k.step_size_ * new_exp_avg_ + k.diff_step_size_ * new_exp_avg_diff_) / rms_;
    const Floats param_ = x[0];
    const Floats new_param_ = (k.shrink_before_ * param_ - change_) * k.shrink_after_;
    x[0] = new_param_;
    x[2] = new_exp_avg_;
    x[3] = new_exp_avg_sq_;
    x[4] = new_exp_avg_diff_;
    x[5] = new_neg_pre_grad_;
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_adan_per_tensor_0, fusedopt_adan_elementwise_0)

}  // namespace fusedopt
